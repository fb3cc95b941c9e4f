"""Replaying the steps of a `train.exact` run on the present layout, against its checksums."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.checkpoint.finding import Checkpoint
from runner.data.blending import Mixture
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.exact.checksum import CHECKSUM
from runner.job.build import start_trainer
from runner.job.prepare import Job
from runner.job.resume_checks import check_continuation
from runner.tools.verify.comparison import drifted_copies
from runner.tracking.metrics import METRICS, read_metrics
from runner.train.data import TrainingData

log = logging.getLogger(__name__)

# These follow from the settings alone, so no device is to blame if they differ.
SCHEDULED = ("samples", "tokens", "train/lr")

Rows = Mapping[int, Mapping[str, float]]  # by step


@dataclass(frozen=True)
class Recorded:
    rows: Rows
    state: Mapping[str, Any]  # the checkpoint's


def plan_replay(job: Job, limit: int | None) -> tuple[Job, Recorded]:
    """The job to start from, and the recorded rows of up to `limit` steps that follow.

    A run's last checkpoint has no steps after it, so that run is replayed from its first step.
    """
    assert job.origin is not None
    checkpoint = job.origin.peek()
    run_dir = checkpoint.folder.resolve().parent.parent
    recorded = {
        row["step"]: {name: row[name] for name in (*SCHEDULED, CHECKSUM)}
        for row in read_metrics(run_dir)
        if CHECKSUM in row
    }
    if not recorded or not checkpoint.manifest.config.get("train.exact"):
        raise InputError(
            f"checkpoint.branch={job.origin.path} can't be replayed: that needs a checkpoint made "
            f"with train.exact=true, and its {CHECKSUM} in {run_dir / METRICS}"
        )
    check_continuation(job, benchmarks=())
    start = checkpoint.manifest.step
    if start + 1 not in recorded:
        _require_fresh_start(checkpoint, recorded, run_dir)
        job, start = replace(job, source=None), 0
    steps = itertools.takewhile(recorded.__contains__, itertools.count(start + 1))
    rows = {step: recorded[step] for step in itertools.islice(steps, limit)}
    return job, Recorded(rows, checkpoint.manifest.state)


def replay(recorded: Recorded, job: Job, mesh: Mesh) -> str | None:
    """Returns a message about the first step that differs, if one does."""
    data = TrainingData(job.config, job.data)
    trainer = start_trainer(job, mesh, [data])
    if job.origin is None:  # an extended run kept these, though its config has another length
        data.mixtures = [Mixture(**mixture) for mixture in recorded.state["blend"]]
        trainer.lr_schedule.set_horizon(**recorded.state["horizon"])
    data.start(trainer.progress, mesh)
    log.info("Replaying steps %d to %d.", min(recorded.rows), max(recorded.rows))
    for step, expected in recorded.rows.items():
        found = trainer.update(trainer.backward(trainer.next_batch(data.train)))
        trainer.model.data_parallel.wait_for_weights()  # no collective may outlast the replay
        if difference := _difference(found, expected, drifted_copies(trainer.model)):
            return f"step {step} is the first that differs: {difference}"
    return None


def _difference(
    found: Mapping[str, float], expected: Mapping[str, float], drifted: list[str]
) -> str | None:
    for name in SCHEDULED:
        if found[name] != expected[name]:
            return (
                f"{name} is {found[name]}, not {expected[name]}.\nSo the run had other settings at "
                "this step; replay from a checkpoint that was saved with those, and change none"
            )
    if drifted:
        return f"the copies of {drifted[0]} disagree.\nThat means faulty hardware in this replay"
    if found[CHECKSUM] != expected[CHECKSUM]:
        return (
            f"{CHECKSUM} is {found[CHECKSUM]}, not {expected[CHECKSUM]}.\nWith the same settings, "
            "code, kind of device and PyTorch version, that means faulty hardware in this replay "
            "or in the recorded run"
        )
    return None


def _require_fresh_start(checkpoint: Checkpoint, recorded: Rows, run_dir: Path) -> None:
    sources = ("model.pretrained", "checkpoint.load", "checkpoint.branch")
    if 1 not in recorded or any(checkpoint.manifest.config.get(key) for key in sources):
        raise InputError(
            f"no step after {checkpoint.folder} has a checksum, and the run didn't start from its "
            f"seed with train.exact; set checkpoint.branch to an earlier checkpoint of {run_dir}"
        )
