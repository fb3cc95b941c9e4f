"""How each run is doing, from its folder's records and what the scheduler says."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.tracking.metrics import METRICS
from runner.tracking.run_folder import CONFIG, is_alive, is_locked
from runner.tracking.runs.records import JOBS, TOKENIZE, JobRecords, JobResult, JobSpec, State
from runner.tracking.runs.slurm_queue import ENDED, SlurmJob, slurm_jobs

ACTIVE = ("queued", "running")
# By Slurm's final state. For COMPLETED and FAILED, the job's own record says more.
ENDINGS: dict[str, tuple[State, str]] = {
    "CANCELLED": ("cancelled", ""),
    "TIMEOUT": ("stopped", "it reached its time limit (launcher.time_min)"),
    "DEADLINE": ("stopped", "it reached its deadline"),
    "PREEMPTED": ("stopped", "it was preempted, and not requeued"),
    "OUT_OF_MEMORY": ("failed", "it ran out of memory"),
    "NODE_FAIL": ("failed", "a node failed"),
    "BOOT_FAIL": ("failed", "a node didn't boot"),
}
WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")


@dataclass(frozen=True)
class JobState:
    state: State  # `stopped` means that the same command would resume it
    cause: str = ""  # one line on why it failed, stopped or waits
    restarts: int = 0
    slurm_id: str | None = None
    cluster: str | None = None  # if the job was submitted to a named cluster
    swept: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key; empty without a record
    log: Path | None = None  # Slurm's output
    loss: float | None = None  # what the task returned
    started: bool = False  # since it was last submitted or launched
    is_success: bool = False  # finished, or stopped at `train.stop_at`
    is_outdated: bool = False  # a later launch, which has left no record, has used the folder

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
    """The state of each run, with one query to Slurm."""
    states = states_of_records(JobRecords.primary(folder) for folder in folders)
    return {records.folder: state for records, state in states.items()}


def states_of_records(all_records: Iterable[JobRecords]) -> dict[JobRecords, JobState]:
    specs = {records: _spec(records) for records in all_records}
    waited_for = {_tokenizing_job(records, spec) for records, spec in specs.items() if spec.after}
    tokenizing = {records: _spec(records) for records in waited_for}
    ids: dict[str | None, set[str]] = defaultdict(set)
    for spec in (*specs.values(), *tokenizing.values()):
        if spec.slurm_id:
            ids[spec.cluster].add(spec.slurm_id)
    # Slurm is asked before results are read, because a job writes its result before it ends.
    jobs = {cluster: slurm_jobs(ids[cluster], cluster) for cluster in ids}
    states = {
        records: _state(records, spec, jobs.get(spec.cluster, {}))
        for records, spec in (tokenizing | specs).items()
    }
    for records, spec in specs.items():
        # Slurm cancels a job whose dependency has failed, and gives no reason.
        if spec.after and states[records].state == "cancelled" and not states[records].started:
            first = states[_tokenizing_job(records, spec)]
            if first.config and first.state not in ACTIVE and not first.is_success:
                what = "failed" if first.state == "failed" else f"was {first.state}"
                cause = ": ".join(filter(None, [f"tokenizing {what}", first.cause]))
                states[records] = replace(
                    states[records], state=first.state, cause=cause, log=first.log
                )
    return {records: states[records] for records in specs}


def _spec(records: JobRecords) -> JobSpec:
    return records.read(JobSpec) or JobSpec(config={})


def _tokenizing_job(records: JobRecords, spec: JobSpec) -> JobRecords:
    return JobRecords(Path(os.path.normpath(records.folder / str(spec.after))), TOKENIZE)


def _state(records: JobRecords, spec: JobSpec, jobs: Mapping[str, SlurmJob]) -> JobState:
    result, size = records.read(JobResult), records.metrics_size()
    log = Path(os.path.normpath(records.folder / spec.log)) if spec.log else None
    if spec.slurm_id:
        job = jobs.get(spec.slurm_id)
        # On another cluster, or after the ids have wrapped around, the id is another job's.
        state, cause = _on_slurm(job if job and job.work_dir == spec.cwd else None, result, log)
    else:
        state, cause = _local_state(spec, result)
    is_outdated = False
    if state not in ACTIVE:
        if records.is_training and is_locked(records.folder):
            state, cause, is_outdated = "running", "", True
        elif result and result.state not in ACTIVE and result.metrics_size != size:
            state, is_outdated = "stopped", True
            cause = "the run was resumed and exited without recording a status"
    return JobState(
        state=state,
        cause=cause,
        restarts=spec.restarts + (result.restarts if result else 0),
        slurm_id=spec.slurm_id,
        cluster=spec.cluster,
        swept=spec.swept,
        config=spec.config,
        log=log,
        loss=result.loss if result else None,
        started=result is not None or (not spec.config and size > 0),
        is_success=result is not None and result.is_success and state == result.state,
        is_outdated=is_outdated,
    )


def _on_slurm(
    job: SlurmJob | None, result: JobResult | None, log: Path | None
) -> tuple[State, str]:
    if job and job.state not in (*ENDED, *WAITING):
        return "running", "Slurm has suspended it" if job.state == "SUSPENDED" else ""
    if result and result.is_success:  # if Slurm has requeued it, that start does nothing
        return result.state, result.cause
    if job and job.state in WAITING:
        return "queued", "" if job.reason == "None" else job.reason
    if job and job.state in ENDINGS:
        return ENDINGS[job.state]
    if result and result.state not in ACTIVE:
        return result.state, result.cause
    if result and result.state == "queued":
        return "cancelled", "it left the queue without starting again"
    if log and log.exists():
        return (
            "failed",
            f"it exited without recording a status; its log ends with: {_last_line(log)}",
        )
    if job:
        return "failed", f"it wrote no log; can the compute nodes write to {log}?"
    return "cancelled", "it left the queue without starting"


def _local_state(spec: JobSpec, result: JobResult | None) -> tuple[State, str]:
    if result and result.state not in ACTIVE:
        return result.state, result.cause
    if spec.process and spec.process[0] == socket.gethostname() and is_alive(spec.process[1]):
        return result.state if result else "queued", ""
    if result is None and spec.config:
        return "stopped", "it was never started"
    return "stopped", "it exited without recording a status"


def _last_line(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1000))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2] or "nothing"
