"""The batch process of a Slurm job. It starts the ranks, and decides what their end means.

Run as `python -m runner.launch.batch TASK FOLDER...`, with a folder for each job of an array.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.checkpoint.names import checkpoints_of, saved_steps
from runner.launch.attempt import ATTEMPT_VARIABLE, STACKS_S, Attempt
from runner.launch.records import JOBS, Ledger, Order, Outcome
from runner.launch.scheduler import UnreachableError, own_job_id, slurm_jobs
from runner.launch.signals import handling

RANK_MODULE = "runner.tasks.submitted"
LOST_PEER = r"closed by peer|reset by peer|Broken pipe|remote process exit|Failed to recv"


def main(task: str, folders: Sequence[str]) -> int:
    ledger = Ledger(Path(folders[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))]), task)
    order = ledger.read(Order)
    assert order is not None, f"{ledger.folder} was removed while its job was queued"
    launcher, counts = order.request.config.launcher, _counts(ledger)

    def record(outcome: Outcome) -> None:
        ledger.write(outcome.model_copy(update=counts))
        print(f"job {own_job_id()}: {outcome.state}  {outcome.cause}".strip(), flush=True)

    terminated = threading.Event()  # Slurm is ending the job; the ranks have time to save
    with handling((signal.SIGTERM,), lambda _: terminated.set()):
        if (idle := counts["idle_restarts"]) > launcher.max_idle_requeues:
            outcome = Outcome(
                state="failed",
                cause=f"it was requeued {idle} times in a row without a new checkpoint "
                "(launcher.max_idle_requeues); raise launcher.time_min or launcher.warning_s",
            )
        else:
            record(Outcome(state="running"))
            ending = _run_ranks(ledger, launcher.stall_min)
            outcome = ending.outcome(ended_by_slurm=not _is_running() or terminated.is_set())
        record(outcome)
        if outcome.state == "queued" and not terminated.is_set():
            if refusal := _requeue():
                record(Outcome(state="stopped", cause=refusal))
            else:
                terminated.wait(60)
    return 0 if outcome.is_success else 1


def _counts(ledger: Ledger) -> dict[str, int]:
    before = ledger.read(Outcome)
    step = max(saved_steps(checkpoints_of(ledger.folder)), default=0)
    idle = before.idle_restarts + 1 if before and before.first_step == step else 0
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return {"restarts": restarts, "idle_restarts": idle, "first_step": step}


@dataclass
class _Ending:
    """What is known once srun has ended."""

    words: dict[str, Any] = field(default_factory=dict)  # the ranks' own
    first_exit: tuple[str, str] | None = None  # which tasks, and how, in srun's words
    due_to: str | None = None  # why Slurm ended the job, which it doesn't say for scancel
    last_line: str = ""

    def hear(self, line: str) -> None:
        self.last_line = line.strip()
        if not self.first_exit and (
            found := re.match(r"srun: error: .*: tasks? (\S+): (.*)", line)
        ):
            self.first_exit = found[1], found[2]
        if found := re.search(r"\*\*\* STEP .* DUE TO ([A-Z ]+[A-Z])", line):
            self.due_to = found[1].lower()

    def outcome(self, ended_by_slurm: bool) -> Outcome:
        told, (tasks, how) = self.words.get("failure"), self.first_exit or ("", "")
        if "result" in self.words and told is None:
            return Outcome.model_validate(self.words["result"])
        if ended_by_slurm and self.due_to:  # if Slurm requeues it, the next start replaces this
            return Outcome(state="stopped", cause=f"Slurm ended it due to {self.due_to}")
        if ended_by_slurm:
            return Outcome(state="cancelled")
        if how == signal.strsignal(signal.SIGUSR2):  # while Python was still starting
            return Outcome(state="queued", cause="requeued after SIGUSR2")
        if "signal" in self.words and told is None:
            return Outcome(state="queued", cause=f"requeued after {self.words['signal']}")
        # A rank that dies can't say so, and the others then tell only of having lost it.
        if how and (told is None or re.search(LOST_PEER, told)):
            hint = ", as happens when memory runs out" if how == "Killed" else ""
            told = f"rank {tasks} died: {how}{hint}"
        return Outcome(state="failed", cause=told or self.last_line or "it ended without a result")


def _run_ranks(ledger: Ledger, stall_min: float | None) -> _Ending:
    ending = _Ending()
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")  # which srun no longer takes over from the job
    command = [
        *("srun", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--input=none"),
        *([f"--cpus-per-task={cpus}"] if cpus else []),
        *(sys.executable, "-u", "-m", RANK_MODULE, ledger.task, str(ledger.folder)),
    ]
    with tempfile.TemporaryDirectory(prefix=".", dir=ledger.folder / JOBS) as folder:
        attempt, env = Attempt(Path(folder)), os.environ | {ATTEMPT_VARIABLE: folder}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, errors="replace") as srun:
            if stall_min:
                watched = (srun, ledger, attempt, stall_min)
                threading.Thread(target=_end_if_stalled, args=watched, daemon=True).start()
            for line in srun.stderr or ():
                print(line, end="", file=sys.stderr, flush=True)
                ending.hear(line)
        ending.words = attempt.words()
    return ending


def _end_if_stalled(
    srun: "subprocess.Popen[str]", ledger: Ledger, attempt: Attempt, minutes: float
) -> None:
    """A rank that hangs alone, or all in the same place, runs into no collective's time-out."""
    size, deadline = ledger.metrics_size(), float("inf")
    while time.monotonic() < deadline:
        time.sleep(min(10, minutes * 6))
        if (now := ledger.metrics_size()) > size:
            deadline = time.monotonic() + minutes * 60
        size = now
    attempt.tell(
        "failure",
        f"it hung: no step in {minutes:g} minutes (launcher.stall_min); "
        "each rank's stack is in its log",
    )
    srun.send_signal(signal.SIGUSR1)  # which srun passes on
    time.sleep(STACKS_S)
    srun.terminate()  # on which it kills the ranks


def _is_running() -> bool:
    """Whether the job is still meant to. To requeue one that was cancelled would revive it."""
    with contextlib.suppress(UnreachableError, KeyError):
        return slurm_jobs([own_job_id()])[own_job_id()].state == "RUNNING"
    return True


def _requeue() -> str:
    """Returns why not, if Slurm refuses."""
    answer = subprocess.run(["scontrol", "requeue", own_job_id()], capture_output=True, text=True)
    return f"Slurm didn't requeue it: {answer.stderr.strip()}" if answer.returncode else ""


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
