"""`model.objective`, through the diffusion transformer in examples/."""

import runpy
import sys

import numpy as np
import pytest
import torch

from runner import api
from runner.__main__ import main
from runner.config.references import load_reference
from tests.support import assert_same_run, metrics
from tests.support.diffusion import FOLDER, KEYS, SMALL


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return api.run([*KEYS, f"run_dir={tmp_path_factory.mktemp('diffusion')}"]).run_dir


def test_the_loss_is_the_mean_of_the_samples_losses(alone):
    discs = load_reference("data", f"{FOLDER}/diffusion.py:NoisyDiscs")(250, 1, 0)
    inputs, time, target = (
        torch.tensor(np.stack([discs[i][name] for i in range(250)])).float()
        for name in ("inputs", "time", "target")
    )
    for weights, metric in {"model": "valid/loss", "ema": "valid/ema_loss"}.items():
        keys = [*SMALL, f"checkpoint.weights={weights}"]
        velocity = api.load(alone, keys).model(inputs, time=time)
        expected = pytest.approx(torch.nn.functional.mse_loss(velocity, target).item(), rel=1e-5)
        assert metrics(alone)[-1][metric] == expected
        (row,) = api.run([*keys, "task=eval", f"checkpoint.load={alone}"]).metrics
        assert row == {"valid/loss": expected, "valid/samples": 250, "valid/tokens": 4000}


def test_the_first_patch_sees_the_last(alone):
    model, x, time = api.load(alone, SMALL).model, torch.zeros(1, 16, 16), torch.ones(1)
    changed = torch.cat([x[:, :-1], x[:, -1:] + 1], 1)
    assert not torch.allclose(model(x, time=time)[:, 0], model(changed, time=time)[:, 0])


def test_it_resumes_on_other_layouts_and_equals_one_process(alone, tmp_path):
    layouts = [
        "parallel.tp=2 parallel.sequence_parallel=true parallel.cp=2",
        "parallel.pp=2 parallel.dp=2 ddp=fsdp train.micro_batch=4 train.recompute=true",
    ]
    for stop, layout in zip((3, 6), layouts, strict=True):
        api.run([*KEYS, f"run_dir={tmp_path}", f"train.stop_at={stop}", *layout.split()])
    assert_same_run(metrics(tmp_path), metrics(alone))


def test_exact_mode_gives_the_same_bits(tmp_path):
    keys = [*KEYS, "train.exact=true", "train.steps=2", "eval.batches=1"]
    api.run([*keys, f"run_dir={tmp_path}/one"])
    api.run([*keys, f"run_dir={tmp_path}/four", "parallel.tp=2", "parallel.dp=2"])
    assert metrics(tmp_path / "four") == metrics(tmp_path / "one")


def test_verify_plan_samples_and_drawing(alone, capfd, monkeypatch):
    layout = ["parallel.tp=2", "parallel.sequence_parallel=true", "precision=bf16"]
    assert main([*KEYS, "task=verify", *layout]) == 0
    assert main([*KEYS, "task=plan", "plan.devices=2"]) == 0
    assert main([*KEYS, "task=samples"]) == 0
    output = capfd.readouterr().out
    assert "matches one process" in output and "parallel.dp=2" in output and "target: [[" in output
    monkeypatch.setattr(sys, "argv", ["draw.py", str(alone)])
    runpy.run_path(str(FOLDER / "draw.py"))
    assert [len(line) for line in capfd.readouterr().out.splitlines()[-16:]] == [64] * 16


FAULTS = """
def mean(output, batch):
    return output.mean()

def tokens(config, tokenizer, counts):
    return [{"tokens": [1], "labels": [2]}], None, None
"""


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.objective=faults.py:mean", r"one loss for each sample, of shape \[32\]"),
        ("data.provider=faults.py:tokens", "must be a dict with inputs"),
        ("data.provider=null", "needs your own samples"),
        ("generate.during_training=[a]", "predict tokens"),
        ("model.z_loss=1e-4", "model.z_loss is for models that predict tokens"),
    ],
)
def test_refusals(override, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "faults.py").write_text(FAULTS)
    with pytest.raises(api.InputError, match=words):
        api.run([*KEYS, "train.micro_batch=32", override])
