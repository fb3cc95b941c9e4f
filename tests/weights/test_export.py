import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from runner.__main__ import main
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.weights.exporting import write_safetensors
from tests.support import last_checkpoint, refusal, saved_tensors, theirs, train
from tests.support.exports import assert_bit_equal, export, tensors_in

TEXT = "Any checkpoint continues on any layout, café au lait. " * 3


@pytest.mark.parametrize("kind", theirs.MODELS)
def test_import_then_export_returns_the_same_model(kind, tmp_path):
    source = theirs.save_random(kind, tmp_path / "in")
    out = export(tmp_path / "out", f"model.pretrained={source}")
    assert_bit_equal(tensors_in(out), tensors_in(source))
    samples = {"tokens": [[*range(9, 29)]], "labels": [[*range(20)]], "attention_mask": [[1] * 20]}
    assert theirs.mean_loss(theirs.load(out), samples) == theirs.mean_loss(
        theirs.load(source), samples
    )


@pytest.mark.parametrize(
    ("kind", "layout"), [("gpt2", "parallel.pp=2"), ("mixtral", "parallel.dp=2 parallel.ep=2")]
)
def test_the_way_through_a_layouts_shards_changes_no_bit(kind, layout, tmp_path):
    source = theirs.save_random(kind, tmp_path / "in")
    split = ["export.format=release", "parallel.tp=2", *layout.split()]
    release = export(tmp_path / "release", f"model.pretrained={source}", *split)
    out = export(tmp_path / "out", f"checkpoint.load={release}")
    assert_bit_equal(tensors_in(out), tensors_in(source))


@pytest.mark.hub
def test_a_hub_model_in_bf16_comes_back_bit_for_bit_with_its_tokenizer(from_hub, tmp_path):
    name = from_hub("HuggingFaceTB/SmolLM2-135M")
    out = export(tmp_path / "out", f"model.pretrained={name}", "export.dtype=bf16")
    found, expected = tensors_in(out), tensors_in(name)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key], expected[key]) for key in expected)
    ours, original = map(transformers.AutoTokenizer.from_pretrained, (out, name))
    assert ours(TEXT).input_ids == original(TEXT).input_ids


@pytest.mark.parametrize(
    ("start", "weights"),
    [
        ("pretrained=gpt2", "model"),
        ("model=llama data.tokenizer=char model.kv_heads=2 parallel.tp=2", "ema"),
        ("model=llama model.moe.experts=3", "model"),
    ],
)
def test_transformers_gives_an_export_the_loss_of_task_eval(start, weights, tmp_path):
    (data := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    if start.startswith("pretrained"):
        start = f"model.pretrained={theirs.save_random('gpt2', tmp_path / 'in')} model.layers=2"
    options = ("data.split=[1,0,0]", "ema.decay=0.5", "optim.lr=0.02", f"data.path={data}")
    train(tmp_path / "run", *options, *start.split())
    load = f"checkpoint.load={tmp_path / 'run'}", f"checkpoint.weights={weights}"
    report = tmp_path / "eval.json"
    assert (
        main(["task=eval", *load, "data.split=[0,1,0]", "eval.batches=null", f"eval.out={report}"])
        == 0
    )

    out = export(tmp_path / "out", *load)
    tokenizer, found = (
        transformers.AutoTokenizer.from_pretrained(out),
        json.loads(report.read_text()),
    )
    ids = np.array([*tokenizer(TEXT).input_ids, tokenizer.eos_token_id])[: found["tokens"] + 1]
    assert len(ids) > len(TEXT) - 16
    samples = {"tokens": ids[:-1].reshape(-1, 16), "labels": ids[1:].reshape(-1, 16)}
    assert theirs.mean_loss(theirs.load(out), samples).item() == pytest.approx(
        found["loss"], rel=1e-5
    )


SEQUENCES = """
def pairs(config, tokenizer, counts):
    samples = [
        {"tokens": [i, 5, 9, 0], "attention_mask": [1, 1, i % 2, 0], "labels": [7, i, -100]}
        for i in range(12)
    ]
    return samples, samples, None
"""


def test_transformers_gives_a_t5_trained_here_the_loss_of_its_validation(tmp_path):
    (tmp_path / "pairs.py").write_text(SEQUENCES)
    model = "model=t5", "model.layers=2", "model.gated=true", "optim.lr=0.02"
    rows = train(tmp_path / "run", *model, f"data.provider={tmp_path}/pairs.py:pairs")
    exec(SEQUENCES, names := {})
    pairs = names["pairs"](None, None, None)[1]
    samples = {key: [pair[key] for pair in pairs] for key in pairs[0]}
    exported = theirs.load(export(tmp_path / "out", f"checkpoint.load={tmp_path / 'run'}"))
    assert theirs.mean_loss(exported, samples).item() == pytest.approx(
        rows[-1]["valid/loss"], rel=1e-5
    )


def test_a_model_that_transformers_lacks_is_offered_plain_safetensors(tmp_path, capfd):
    train(tmp_path / "run", "model.moe.experts=2", "model.layers=1", "train.steps=1")
    load = f"checkpoint.load={tmp_path / 'run'}"
    message = refusal(capfd, "task=export", load, f"export.out={tmp_path / 'out'}")
    assert "model.moe.experts=2" in message and "export.format=safetensors" in message
    out = export(tmp_path / "out", load, "export.format=safetensors")
    saved = saved_tensors(last_checkpoint(tmp_path / "run"))
    weights = {key[6:]: tensor for key, tensor in saved.items() if key.startswith("model/")}
    assert_bit_equal(load_file(out / "model.safetensors"), weights)
    assert json.loads((out / "lockstep.json").read_text())["model"]["moe"]["experts"] == 2
    assert "not empty" in refusal(capfd, "task=export", load, f"export.out={out}")


def test_an_overflow_in_fp16_is_refused_and_leaves_nothing(tmp_path, capfd):
    model = theirs.load(theirs.save_random("gpt2", tmp_path / "in"))
    model.transformer.ln_f.bias.data[0] = 1e6
    model.save_pretrained(tmp_path / "large")
    byte_tokenizer().save(tmp_path / "large")
    command = f"model.pretrained={tmp_path / 'large'}", f"export.out={tmp_path / 'out'}"
    assert "head.norm.bias" in refusal(capfd, "task=export", "export.dtype=fp16", *command)
    assert not (tmp_path / "out").exists()


@pytest.mark.fast
def test_transformers_reads_an_export_of_several_files(tmp_path):
    source = theirs.save_random("llama", tmp_path / "model")
    expected = theirs.load(source).state_dict()
    tensors = {name: tensor.clone() for name, tensor in tensors_in(source).items()}
    (source / "model.safetensors").unlink()
    write_safetensors(tensors.items(), source, file_bytes=30_000)
    assert len(list(source.glob("*.safetensors"))) > 2
    assert_bit_equal(theirs.load(source).state_dict(), expected)
