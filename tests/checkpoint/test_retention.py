"""What pruning spares, and when a run saves."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest

from runner.checkpoint.finding import saved_steps
from runner.train.callbacks import checkpointing
from tests.support import metrics, train

RUN = ("model.layers=1", "checkpoint.every=1", "checkpoint.keep=1")


def kept(run_dir):
    return sorted(saved_steps(run_dir / "checkpoints"))


@pytest.mark.parametrize("length", ["train.steps={steps}", "train.samples={samples}"])
def test_an_extended_run_keeps_the_checkpoint_that_it_had_ended_with(length, tmp_path):
    for steps in (3, 7):
        train(tmp_path, *RUN, length.format(steps=steps, samples=12 * steps - 1))
    assert kept(tmp_path) == [3, 7]


def test_a_loss_that_blows_up_but_stays_finite_spares_the_last_good_checkpoint(tmp_path):
    run = (*RUN, "train.steps=9", "schedule.name=constant")
    train(tmp_path, *run, "train.stop_at=3")
    losses = [row["train/loss"] for row in train(tmp_path, *run, "optim.lr=3")]
    assert losses[3] < 6 and min(losses[4:]) > 12
    assert kept(tmp_path) == [3, 9]


def test_a_checkpoint_that_holds_a_users_file_is_kept(tmp_path):
    train(tmp_path, *RUN, "train.stop_at=2")
    (tmp_path / "checkpoints/iter_0000002/scores.json").write_text("{}")
    train(tmp_path, *RUN)
    assert kept(tmp_path) == [2, 6]


def test_rows_that_a_resume_replaces_are_kept_aside(tmp_path):
    first = train(tmp_path, *RUN, "train.stop_at=3")
    shutil.rmtree(tmp_path / "checkpoints/iter_0000003")
    train(tmp_path, *RUN, "optim.lr=0.1")
    [line] = (tmp_path / "logs/superseded_metrics.jsonl").read_text().splitlines()
    assert json.loads(line)["train/lr"] == first[2]["train/lr"] != metrics(tmp_path)[2]["train/lr"]


def test_a_run_saves_every_30_minutes_by_default(tmp_path, monkeypatch):
    readings = itertools.count(step=11 * 60)  # there is one in each step, and one after a save
    monkeypatch.setattr(checkpointing, "time", SimpleNamespace(monotonic=lambda: next(readings)))
    train(tmp_path, "model.layers=1", "train.steps=8")
    assert kept(tmp_path) == [3, 6, 8]
