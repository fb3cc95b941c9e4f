"""The state of each job: queued, running, finished, failed, cancelled or stopped.

A job may die without a word, so its records alone can't tell. They are combined with what Slurm
says or, for a local launch, with whether its process is alive. The lock on the run's folder has the
last word, as the run may since have been resumed by a launch that left no record.
"""

import os
import socket
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.errors import RunError
from runner.tracking.metrics import METRICS
from runner.tracking.run_folder import CONFIG, is_alive, is_locked
from runner.tracking.runs.records import JOBS, TOKENIZE, JobRecords, JobResult, JobSpec, State

TIMEOUT_S = 120
SQUEUE = ("squeue", "--all", "--array", "--states=all", "--format=%i|%T|%r|%Z")
SACCT = ("sacct", "--allocations", "--parsable2", "--format=JobID,State,Reason,WorkDir")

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
ENDED = ("COMPLETED", "FAILED", *ENDINGS)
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


@dataclass(frozen=True)
class SlurmJob:
    state: str  # Slurm's name for it, such as PENDING
    reason: str = ""
    work_dir: str = ""


class SlurmUnreachableError(RunError):
    """Slurm's commands are installed, but its controller doesn't answer."""


def points_of(run_dir: Path) -> list[Path]:
    """A run's own folder, and those of a sweep's points. One `run_dir` may have served both."""

    def is_run(folder: Path) -> bool:
        return any((folder / name).exists() for name in (JOBS, CONFIG, METRICS))

    return list(filter(is_run, [run_dir, *sorted(run_dir.glob("*/"))]))


def job_states(folders: Iterable[Path]) -> dict[Path, JobState]:
    """The state of each run, with one query to each Slurm cluster."""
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


def slurm_jobs(ids: Collection[str], cluster: str | None = None) -> dict[str, SlurmJob]:
    """Those of the jobs that Slurm still knows, by an id such as `12` or `12_3`.

    squeue forgets a job some minutes after its end. sacct remembers, where a site runs it.
    """
    where = [f"--clusters={cluster}"] if cluster else []
    answer = _query([*SQUEUE, *where], ids)
    # squeue exits with 1 both for a lone id that it has forgotten and for an outage.
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise SlurmUnreachableError(f"Slurm doesn't answer: {answer.stderr.strip()}")
    found = _parse(answer.stdout)
    if forgotten := set(ids) - found.keys():
        # A job that has left the queue has ended, even if sacct missed that and shows it running.
        accounted = _parse(_query([*SACCT, *where], forgotten).stdout)
        found = {id: job for id, job in accounted.items() if job.state in ENDED} | found
    return found


def own_job_id() -> str:
    """The current job's id. In an array, the last job's SLURM_JOB_ID would mean all of them."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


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
        ending = _last_line(log)
        return "failed", f"it exited without recording a status; its log ends with: {ending}"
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


def _query(command: list[str], ids: Collection[str]) -> subprocess.CompletedProcess[str]:
    jobs = ",".join(sorted({job.partition("_")[0] for job in ids}))
    # A user's own filters and formats for these commands would hide jobs.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    try:
        return subprocess.run(
            [*command, "--noheader", f"--jobs={jobs}"],
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            env=env,
        )
    except FileNotFoundError:  # the folder was copied from the cluster
        return subprocess.CompletedProcess(command, 0, "", "")
    except subprocess.TimeoutExpired as error:
        raise SlurmUnreachableError(f"Slurm doesn't answer: {error}") from error


def _parse(table: str) -> dict[str, SlurmJob]:
    rows = (line.split("|", 3) for line in table.splitlines() if line.count("|") >= 3)
    # sacct says "CANCELLED by 1000".
    return {job: SlurmJob(state.partition(" ")[0], *rest) for job, state, *rest in rows}
