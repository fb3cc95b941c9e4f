"""Replaying the steps of a `train.exact` run on the present layout, against its checksums."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from runner.checkpoint.finding import Checkpoint
from runner.data.iterators import Share, build_train_valid_test_data_iterators
from runner.errors import InputError
from runner.job.build import start_trainer
from runner.job.prepare import Job
from runner.job.resume_checks import blend_phases
from runner.parallel.mesh import Mesh
from runner.tracking.metrics import METRICS, read_metrics
from runner.training.trainer import CHECKSUM
from runner.verification.comparison import drifted_copies

log = logging.getLogger(__name__)

Checksums = Mapping[int, int]  # by step


def plan_replay(job: Job, limit: int | None) -> tuple[Job, Checksums]:
    """The job to start from, and the recorded checksums of up to `limit` steps that follow.

    A run's last checkpoint has no steps after it, so that run is replayed from its first step.
    """
    assert job.origin is not None
    checkpoint = job.origin.peek()
    run_dir = checkpoint.folder.resolve().parent.parent
    recorded = {row["step"]: row[CHECKSUM] for row in read_metrics(run_dir) if CHECKSUM in row}
    if not recorded or not checkpoint.manifest.config.get("train.exact"):
        raise InputError(
            f"checkpoint.branch={job.origin.path} can't be replayed: that needs a checkpoint made "
            f"with train.exact=true, and its {CHECKSUM} in {run_dir / METRICS}"
        )
    start = checkpoint.manifest.step
    if start + 1 not in recorded:
        _require_fresh_start(checkpoint, recorded, run_dir)
        job, start = replace(job, source=None), 0
    steps = itertools.takewhile(recorded.__contains__, itertools.count(start + 1))
    return job, {step: recorded[step] for step in itertools.islice(steps, limit)}


def replay(recorded: Checksums, job: Job, mesh: Mesh) -> list[str]:
    """Returns what differs at the first step that does, or nothing."""
    trainer, share = start_trainer(job, mesh), Share(mesh.dp.rank, mesh.dp.size)
    phases = blend_phases(job, trainer.progress)
    data = build_train_valid_test_data_iterators(
        job.config, job.data, trainer.progress, share, phases
    )
    log.info("Replaying steps %d to %d.", min(recorded), max(recorded))
    for step, expected in recorded.items():
        found = trainer.update(trainer.backward(next(data.train)))[CHECKSUM]
        if drifted := drifted_copies(trainer.model):
            return [f"step {step} is the first that differs: the copies of {drifted[0]} disagree"]
        if found != expected:
            return [f"step {step} is the first that differs: {CHECKSUM} is {found}, not {expected}"]
    trainer.model.data_parallel.wait_for_weights()
    return []


def _require_fresh_start(checkpoint: Checkpoint, recorded: Checksums, run_dir: Path) -> None:
    sources = ("model.pretrained", "checkpoint.load", "checkpoint.branch")
    if 1 not in recorded or any(checkpoint.manifest.config.get(key) for key in sources):
        raise InputError(
            f"no step after {checkpoint.folder} has a checksum, and the run didn't start from its "
            f"seed with train.exact; set checkpoint.branch to an earlier checkpoint of {run_dir}"
        )
