"""`task=eval`, and `release` checkpoints."""

import json
import math

import pytest
import torch

from runner.__main__ import main
from tests.support import last_checkpoint, metrics, refusal, saved_tensors, train
from tests.support.plain_gpt import loss_and_gradients


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, "ema.decay=0.5", "model.dropout=0.1", "data.split=[8,1,1]")
    return folder


def evaluate(tmp_path, *arguments):
    assert main(["task=eval", f"eval.out={tmp_path}/eval.json", *arguments]) == 0
    return json.loads((tmp_path / "eval.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "logged"),
    [
        ("parallel.tp=2 parallel.pp=2", "valid/loss"),
        ("checkpoint.weights=ema seed=5", "valid/ema_loss"),
        ("eval.split=test", "test/loss"),
    ],
)
def test_a_checkpoint_scores_as_it_did_in_training(arguments, logged, run, tmp_path):
    result = evaluate(tmp_path, f"checkpoint.load={run}", "eval.batches=1", *arguments.split())
    assert result["loss"] == pytest.approx(metrics(run)[-1][logged], rel=1e-6)


def test_other_data_is_scored_once_in_full(run, tmp_path):
    text = ("Ünïcode costs more bytes than letters. " * 5 + "End.").encode()
    (tmp_path / "text.txt").write_bytes(text)
    data = (f"data.path={tmp_path}/text.txt", "data.split=[0,1,0]", "eval.batches=null")
    result = evaluate(tmp_path, f"checkpoint.load={run}", *data, "parallel.dp=2")
    saved = saved_tensors(last_checkpoint(run))
    weights = {key.removeprefix("model/"): saved[key] for key in saved if key.startswith("model/")}
    ids = torch.tensor(list(text))
    loss, _ = loss_and_gradients(weights, ids[:-1].view(13, 16), ids[1:].view(13, 16), heads=4)
    assert result["tokens"] == 13 * 16
    expected = (loss, math.exp(loss), loss / math.log(2))
    assert (result["loss"], result["perplexity"], result["bits_per_byte"]) == pytest.approx(
        expected, rel=1e-5
    )


def test_a_release_holds_the_chosen_weights_alone(run, tmp_path, capfd):
    out = tmp_path / "exports/ema"
    export = ["task=export", "export.format=release", f"checkpoint.load={run}", f"export.out={out}"]
    assert main([*export, "checkpoint.weights=ema", "parallel.tp=2"]) == 0
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert {key.split("/")[0] for key in saved_tensors(out / "release")} == {"model"}
    result = evaluate(tmp_path, f"checkpoint.load={out}", "eval.batches=1")
    assert result["loss"] == pytest.approx(metrics(run)[-1]["valid/ema_loss"], rel=1e-6)
    assert "not empty" in refusal(capfd, *export)
    assert "has no EMA" in refusal(
        capfd, "task=eval", f"checkpoint.load={out}", "checkpoint.weights=ema"
    )
    assert "weights alone" in refusal(capfd, f"checkpoint.branch={out}")


OWN_HEADS = """
import torch.nn.functional as F
from torch import nn
from runner import api

class Plain(nn.Linear):
    def forward(self, x, batch):
        logits = super().forward(x)
        return logits if batch.labels is None else self.loss(logits, batch.labels)

    def loss(self, logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

class Squared(Plain):
    def loss(self, logits, labels):
        return (logits[..., 0] - labels / 100).square().sum()

def model(config, mesh):
    head = globals()[config.options["head"]](config.hidden, config.vocab_size)
    return {"embedding": api.Embedding(config, mesh), "head": head}
"""


@pytest.mark.parametrize("head", ["Plain", "Squared"])
def test_only_a_cross_entropy_has_a_perplexity(head, tmp_path):
    (tmp_path / "own.py").write_text(OWN_HEADS)
    own = (f"model.provider={tmp_path}/own.py:model", f"model.options.head={head}")
    rows = train(tmp_path / "run", *own, "train.steps=1")
    result = evaluate(tmp_path, f"checkpoint.load={tmp_path}/run", *own, "eval.batches=1")
    assert result["loss"] == pytest.approx(rows[-1]["valid/loss"])
    if head == "Plain":
        assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    else:
        assert not {"perplexity", "bits_per_byte"} & {*result, *result["sets"]["valid"]}


def test_an_evaluation_without_labels_is_an_error(run, tmp_path, capfd):
    record = {"prompt": "p" * 130, "completion": "yes"}  # whole samples end before the completion
    (tmp_path / "long.jsonl").write_text(json.dumps(record))
    data = (f"data.path={tmp_path}/long.jsonl", "data.split=[0,1,0]", "eval.batches=null")
    arguments = ("task=eval", f"checkpoint.load={run}", f"eval.out={tmp_path}/out.json", *data)
    said = refusal(capfd, *arguments)
    assert "label" in said and "data.seq_len=16" in said
    assert not (tmp_path / "out.json").exists()
