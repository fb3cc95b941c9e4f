"""`task=eval`, and `release` checkpoints."""

import json
import math

import pytest
import torch

from runner.__main__ import main
from tests.plain_gpt import loss_and_gradients
from tests.support import last_checkpoint, metrics, refusal, saved_tensors, train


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
