"""Ranks that are killed, at random moments and in each phase of saving."""

import functools
import os
import shutil
import signal
from pathlib import Path

import pytest

from benchmarks.soak import soak
from runner.checkpoint import finding, saving
from runner.checkpoint.manifest import Manifest
from runner.config.request import Request
from runner.errors import RunError
from runner.job import train as train_ranks
from runner.job.prepare import prepare_job
from runner.launch.ranks import run_on_ranks
from tests.support import metrics, tiny_config, train

RUN = (
    "parallel.pp=2",
    "model.layers=2",
    "checkpoint.every=1",
    "checkpoint.keep=2",
    "train.steps=4",
)
# The function that dies, and how many calls of it go well first.
PHASES = {
    "before the tensors": (saving, "write_parts", 2),
    "before the checksums": (saving, "_sync_and_measure", 4),
    "before the manifest": (Manifest, "write", 2),
    "before the rename": (Path, "rename", 2),
    "before the tracker": (finding, "point_tracker_at", 2),
    "while pruning": (shutil, "rmtree", 0),
}


def test_a_short_soak(tmp_path):
    outcome = soak(tmp_path, kills=4, seed=1)
    assert outcome.kills > 0 and outcome.same_metrics and outcome.same_state


def train_until_killed(job, phase, mesh):
    owner, name, spared = PHASES[phase]
    original, calls = getattr(owner, name), iter(range(spared))

    def dying(*arguments, **named):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **named)

    if mesh.rank == 0:
        setattr(owner, name, dying)
    train_ranks.train(job, mesh, benchmarks=())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *RUN)


@pytest.mark.parametrize("phase", PHASES)
def test_a_restart_takes_the_newest_whole_checkpoint(phase, unbroken, tmp_path, capfd):
    job = prepare_job(
        Request(tiny_config(*RUN, f"run_dir={tmp_path}", "checkpoint.background=false"))
    )
    with pytest.raises(RunError, match="rank 0 was killed"):
        run_on_ranks(functools.partial(train_until_killed, job, phase), job.config)
    assert len(metrics(tmp_path)) == 3
    assert train(tmp_path, *RUN) == unbroken
    whole = 3 if phase in ("before the tracker", "while pruning") else 2
    assert f" from step {whole} " in capfd.readouterr().out
    left = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert left == ["iter_0000003", "iter_0000004", "latest_checkpointed_iteration.txt"]


def train_with_private_disks(job, mesh):
    """Rank 1's files vanish before rank 0 commits, as if it had written to its node's own disk."""
    measure = saving._sync_and_measure

    def losing(checkpoint, folder, *, checksum):
        files = measure(checkpoint, folder, checksum=checksum)
        shutil.rmtree(folder)
        return files

    if mesh.rank == 1:
        saving._sync_and_measure = losing
    train_ranks.train(job, mesh, benchmarks=())


def test_a_checkpoint_whose_files_rank_0_cant_see_is_not_committed(tmp_path, capfd):
    job = prepare_job(Request(tiny_config(*RUN, f"run_dir={tmp_path}")))
    with pytest.raises(RunError, match="all nodes must share run_dir"):
        run_on_ranks(functools.partial(train_with_private_disks, job), job.config)
    assert "saved" not in capfd.readouterr().out
    assert not list((tmp_path / "checkpoints").iterdir())
