"""The learning rate and the batch size, as the metrics show them."""

import math

import pytest

from tests.support import train

CONSTANT = ("model.layers=1", "train.steps=12", "optim.lr=0.01", "eval.every=null")
RUN = (*CONSTANT, "schedule.min_lr=0.002")
DECAY = {
    "constant": lambda step: 1,
    "linear": lambda step: (12 - step) / 10,
    "cosine": lambda step: math.cos(math.pi / 2 * (step - 2) / 10) ** 2,
    "wsd": lambda step: min(1, (12 - step) / 3),
}


def rates(rows):
    return [row["train/lr"] for row in rows]


@pytest.mark.parametrize("name", DECAY)
def test_schedule(name, tmp_path):
    run = {"constant": CONSTANT, "wsd": (*RUN, "schedule.decay_share=0.25")}.get(name, RUN)
    rows = train(tmp_path, *run, f"schedule.name={name}", "checkpoint.keep=1")
    assert rates(rows) == pytest.approx(
        [0.005, 0.01, *(0.002 + 0.008 * DECAY[name](s) for s in range(3, 13))]
    )
    kept = sorted(path.name for path in tmp_path.glob("checkpoints/iter_*"))
    assert kept == (["iter_0000009"] if name == "wsd" else []) + ["iter_0000012"]


def test_ramp_up_with_a_length_in_samples(tmp_path):
    rows = train(
        tmp_path,
        "train.samples=6e1",
        "train.rampup=[4,4,24]",
        "parallel.dp=2",
        "schedule.name=linear",
    )
    assert [row["samples"] for row in rows] == [4, 8, 12, 20, 28, 40, 52, 64]
    assert [row["tokens"] for row in rows] == [16 * row["samples"] for row in rows]
    assert rates(rows) == pytest.approx(
        [5e-4, *(1e-4 + 9e-4 * (64 - row["samples"]) / 56 for row in rows[1:])]
    )


def test_the_schedule_follows_samples_when_the_batch_changes_at_a_resume(tmp_path):
    run = ("model.layers=1", "train.samples=96", "schedule.warmup_steps=4")
    by_samples = {row["samples"]: row["train/lr"] for row in train(tmp_path / "a", *run)}
    train(tmp_path / "b", *run, "train.stop_at=2")
    rows = train(tmp_path / "b", *run, "train.global_batch=24")
    assert [row["samples"] for row in rows] == [12, 24, 48, 72, 96]
    assert rates(rows) == [by_samples[row["samples"]] for row in rows]


def test_a_longer_run_keeps_its_horizon_unless_told(tmp_path, capfd):
    linear = (*RUN, "schedule.name=linear")
    train(tmp_path, *linear)
    capfd.readouterr()
    assert rates(train(tmp_path, *linear, "train.steps=14"))[-3:] == [0.002] * 3
    said = capfd.readouterr().out
    assert "was to be 0.002, and is now 0.002" in said and "schedule.horizon_steps=14" in said
    rows = train(tmp_path, *linear, "train.steps=18", "schedule.horizon_steps=18")
    assert rates(rows)[14:] == pytest.approx([0.0035, 0.003, 0.0025, 0.002])
    assert "was to be 0.002, and is now 0.0035" in capfd.readouterr().out
