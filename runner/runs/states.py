"""How each run is doing, from its folder's records and what the scheduler says."""

import fcntl
import os
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.runs.records import JOBS, Ledger, Order, Outcome, State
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
    states = ledger_states(Ledger.foremost(folder) for folder in folders)
    return {ledger.folder: state for ledger, state in states.items()}


def ledger_states(ledgers: Iterable[Ledger]) -> dict[Ledger, JobState]:
    orders = {ledger: ledger.read(Order) or Order(config={}) for ledger in ledgers}
    # Slurm is asked first: a job writes its outcome before it ends.
    jobs = slurm_jobs([order.slurm_id for order in orders.values() if order.slurm_id])
    return {ledger: _state(ledger, order, jobs) for ledger, order in orders.items()}


def _state(ledger: Ledger, order: Order, jobs: Mapping[str, SlurmJob]) -> JobState:
    outcome, size = ledger.read(Outcome), ledger.metrics_size()
    log = Path(os.path.normpath(ledger.folder / order.log)) if order.log else None
    if order.slurm_id:
        job = jobs.get(order.slurm_id)
        # On another cluster, or after the ids have wrapped around, the id is another job's.
        state, cause = _on_slurm(job if job and job.work_dir == order.cwd else None, outcome, log)
    else:
        state, cause = _here(order, outcome)
    if state == "cancelled" and order.after and outcome is None:
        tokenizing = Ledger.foremost(ledger.folder / order.after).read(Outcome)
        if tokenizing and tokenizing.state == "failed":
            state, cause = "failed", f"tokenizing failed: {tokenizing.cause}"
    if state not in ACTIVE:
        if ledger.task == "train" and _is_locked(ledger.folder):
            state, cause = "running", ""
        elif outcome and outcome.state not in ACTIVE and outcome.metrics_size != size:
            state, cause = "stopped", "it went on later, and left no word of its end"
    return JobState(
        state=state,
        cause=cause,
        restarts=order.restarts + (outcome.restarts if outcome else 0),
        slurm_id=order.slurm_id,
        swept=order.swept,
        config=order.config,
        log=log,
        loss=outcome.loss if outcome else None,
        started=outcome is not None or (not order.config and size > 0),
        is_success=outcome is not None and outcome.is_success and state == outcome.state,
    )


def _on_slurm(job: SlurmJob | None, outcome: Outcome | None, log: Path | None) -> tuple[State, str]:
    if job and job.state in WAITING:
        return "queued", "" if job.reason == "None" else job.reason
    if job and job.state not in (*ENDINGS, "COMPLETED", "FAILED"):
        return "running", ""
    if outcome and outcome.is_success:
        return outcome.state, outcome.cause
    if job and job.state in ENDINGS:
        return ENDINGS[job.state]
    if outcome and outcome.state not in ACTIVE:
        return outcome.state, outcome.cause
    if outcome and outcome.state == "queued":
        return "cancelled", "it left the queue without starting again"
    if log and log.exists():
        return "failed", f"it ended without a word; its log ends with: {_last_line(log)}"
    if job:
        return "failed", f"it wrote no log; can the compute nodes write to {log}?"
    return "cancelled", "it left the queue without starting"


def _here(order: Order, outcome: Outcome | None) -> tuple[State, str]:
    if outcome and outcome.state not in ACTIVE:
        return outcome.state, outcome.cause
    if order.process and _is_alive(*order.process):
        return outcome.state if outcome else "queued", ""
    if outcome is None and order.config:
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
