"""How each run is doing, from its folder's records and what the scheduler says."""

import fcntl
import os
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.runs.records import JOBS, JobRecords, JobResult, JobSpec, State
from runner.runs.slurm_queue import SlurmJob, slurm_jobs
from runner.tracking.metrics import METRICS
from runner.tracking.run_folder import CONFIG, LOCK

ACTIVE = ("queued", "running")
# Slurm's word for a job that is over. COMPLETED and FAILED follow from the job's own record.
ENDINGS: dict[str, tuple[State, str]] = {
    "CANCELLED": ("cancelled", ""),
    "TIMEOUT": ("stopped", "it ran into launcher.time_min"),
    "DEADLINE": ("stopped", "it ran into its deadline"),
    "PREEMPTED": ("stopped", "it was preempted, and not requeued"),
    "OUT_OF_MEMORY": ("failed", "it ran out of memory"),
    "NODE_FAIL": ("failed", "a node failed"),
    "BOOT_FAIL": ("failed", "a node didn't boot"),
}
WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")


@dataclass(frozen=True)
class JobState:
    state: State  # `stopped` means that the same command would go on with it
    cause: str = ""  # one line on why it failed, stopped or waits
    restarts: int = 0
    slurm_id: str | None = None
    swept: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key; empty without a record
    log: Path | None = None  # Slurm's output
    loss: float | None = None  # what the task returned
    started: bool = False  # under its latest order
    is_success: bool = False  # finished, or stopped at `train.stop_at`

    @property
    def summary(self) -> str:
        loss = "" if self.loss is None else f"loss {self.loss:.4f}"
        return ", ".join(filter(None, [self.state, self.cause, loss]))


def points_of(run_dir: Path) -> list[Path]:
    """A run's own folder, and those of a sweep's points. One `run_dir` may have served both."""

    def is_run(folder: Path) -> bool:
        return any((folder / name).exists() for name in (JOBS, CONFIG, METRICS))

    return list(filter(is_run, [run_dir, *sorted(run_dir.glob("*/"))]))


def job_states(folders: Iterable[Path]) -> dict[Path, JobState]:
    """The state of each run, for one question to the scheduler."""
    states = states_of_records(JobRecords.foremost(folder) for folder in folders)
    return {records.folder: state for records, state in states.items()}


def states_of_records(all_records: Iterable[JobRecords]) -> dict[JobRecords, JobState]:
    specs = {records: records.read(JobSpec) or JobSpec(config={}) for records in all_records}
    # Slurm is asked first: a job writes its outcome before it ends.
    jobs = slurm_jobs([spec.slurm_id for spec in specs.values() if spec.slurm_id])
    return {records: _state(records, spec, jobs) for records, spec in specs.items()}


def _state(records: JobRecords, spec: JobSpec, jobs: Mapping[str, SlurmJob]) -> JobState:
    result, size = records.read(JobResult), records.metrics_size()
    log = Path(os.path.normpath(records.folder / spec.log)) if spec.log else None
    if spec.slurm_id:
        job = jobs.get(spec.slurm_id)
        # On another cluster, or after the ids have wrapped around, the id is another job's.
        state, cause = _on_slurm(job if job and job.work_dir == spec.cwd else None, result, log)
    else:
        state, cause = _local_state(spec, result)
    if state == "cancelled" and spec.after and result is None:
        tokenizing = JobRecords.foremost(records.folder / spec.after).read(JobResult)
        if tokenizing and tokenizing.state == "failed":
            state, cause = "failed", f"tokenizing failed: {tokenizing.cause}"
    if state not in ACTIVE:
        if records.is_training and _is_locked(records.folder):
            state, cause = "running", ""
        elif result and result.state not in ACTIVE and result.metrics_size != size:
            state, cause = "stopped", "it went on later, and left no word of its end"
    return JobState(
        state=state,
        cause=cause,
        restarts=spec.restarts + (result.restarts if result else 0),
        slurm_id=spec.slurm_id,
        swept=spec.swept,
        config=spec.config,
        log=log,
        loss=result.loss if result else None,
        started=result is not None or (not spec.config and size > 0),
        is_success=result is not None and result.is_success and state == result.state,
    )


def _on_slurm(
    job: SlurmJob | None, result: JobResult | None, log: Path | None
) -> tuple[State, str]:
    if job and job.state in WAITING:
        return "queued", "" if job.reason == "None" else job.reason
    if job and job.state not in (*ENDINGS, "COMPLETED", "FAILED"):
        return "running", ""
    if result and result.is_success:
        return result.state, result.cause
    if job and job.state in ENDINGS:
        return ENDINGS[job.state]
    if result and result.state not in ACTIVE:
        return result.state, result.cause
    if result and result.state == "queued":
        return "cancelled", "it left the queue without starting again"
    if log and log.exists():
        return "failed", f"it ended without a word; its log ends with: {_last_line(log)}"
    if job:
        return "failed", f"it wrote no log; can the compute nodes write to {log}?"
    return "cancelled", "it left the queue without starting"


def _local_state(spec: JobSpec, result: JobResult | None) -> tuple[State, str]:
    if result and result.state not in ACTIVE:
        return result.state, result.cause
    if spec.process and _is_alive(*spec.process):
        return result.state if result else "queued", ""
    if result is None and spec.config:
        return "stopped", "it was never started"
    return "stopped", "it left no word of its end"


def _is_alive(host: str, process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's
        pass
    return host == socket.gethostname()


def _is_locked(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _last_line(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1000))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2] or "nothing"
