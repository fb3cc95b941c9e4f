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
from pathlib import Path
from typing import Any

from runner.checkpoint.names import checkpoints_of, saved_steps
from runner.config.schema import Config
from runner.launch.attempt import ATTEMPT_VARIABLE, STACKS_S, Attempt
from runner.launch.records import JOBS, Ledger, Order, Outcome
from runner.launch.scheduler import SlurmJob, UnreachableError, own_job_id, slurm_jobs
from runner.launch.signals import handling

RANK_MODULE = "runner.tasks.submitted"


def main(task: str, folders: Sequence[str]) -> int:
    ledger = Ledger(Path(folders[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))]), task)
    order = ledger.read(Order)
    assert order is not None, f"{ledger.folder} was removed while its job was queued"
    config, counts = order.request.config, _counts(ledger)

    def record(outcome: Outcome) -> None:
        ledger.write(outcome.model_copy(update=counts))
        print(f"job {own_job_id()}: {outcome.state}  {outcome.cause}".strip(), flush=True)

    terminated = threading.Event()  # Slurm is ending the job; the ranks have time to save
    with handling((signal.SIGTERM,), lambda _: terminated.set()):
        if (idle := counts["idle_restarts"]) > config.launcher.max_idle_requeues:
            outcome = Outcome(
                state="failed",
                cause=f"it was requeued {idle} times in a row without a new checkpoint "
                "(launcher.max_idle_requeues); raise launcher.time_min or launcher.warning_s",
            )
        else:
            record(Outcome(state="running"))
            outcome = _judge(_run_ranks(ledger, config), terminated.is_set())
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


def _run_ranks(ledger: Ledger, config: Config) -> dict[str, Any]:
    """The ranks' words, with what only srun and the clock can tell."""
    with tempfile.TemporaryDirectory(prefix=".", dir=ledger.folder / JOBS) as folder:
        attempt = Attempt(Path(folder).absolute())
        # Since Slurm 22.05, srun doesn't take this over from the job.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        srun = subprocess.Popen(
            [
                *("srun", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--input=none"),
                *([f"--cpus-per-task={cpus}"] if cpus else []),
                *(sys.executable, "-u", "-m", RANK_MODULE, ledger.task, ledger.folder),
            ],
            env=os.environ | {ATTEMPT_VARIABLE: str(attempt.folder)},
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        if minutes := config.launcher.stall_min:
            watch = (srun, ledger, attempt, minutes)
            threading.Thread(target=_end_if_stalled, args=watch, daemon=True).start()
        first_exit, last_line = None, ""
        assert srun.stderr is not None
        for last_line in srun.stderr:
            print(last_line, end="", file=sys.stderr, flush=True)
            first_exit = first_exit or re.match(r"srun: error: .*: tasks? (\S+): (.*)", last_line)
        srun.wait()
        words = attempt.words()
    if first_exit and first_exit[2] == signal.strsignal(signal.SIGUSR2):  # as Python was starting
        return {"signal": "SIGUSR2"}
    # The others fail because a rank has died, and it can't say so itself.
    if first_exit and not first_exit[2].startswith("Exited") and not _blames_a_cause(words):
        hint = ", as happens when memory runs out" if first_exit[2] == "Killed" else ""
        words["failure"] = f"rank {first_exit[1]} died: {first_exit[2]}{hint}"
    if srun.returncode and not words:
        words["failure"] = first_exit[0] if first_exit else last_line.strip()
    return words


def _blames_a_cause(words: dict[str, Any]) -> bool:
    """Whether a failure was told that isn't just the loss of another rank."""
    lost_peer = r"closed by peer|reset by peer|Broken pipe|remote process exit|Failed to recv"
    return "failure" in words and not re.search(lost_peer, words["failure"])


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


def _judge(words: dict[str, Any], terminated: bool) -> Outcome:
    if "result" in words and "failure" not in words:
        return Outcome.model_validate(words["result"])
    job = _own_job()
    if job.reason == "TimeLimit":
        return Outcome(state="stopped", cause="it ran into launcher.time_min")
    if terminated or job.state != "RUNNING":
        # If Slurm has requeued the job instead, it says so, and the next start replaces this.
        return Outcome(state="cancelled")
    if "signal" in words and "failure" not in words:
        return Outcome(state="queued", cause=f"requeued after {words['signal']}")
    return Outcome(state="failed", cause=words.get("failure", "it ended without a result"))


def _own_job() -> SlurmJob:
    with contextlib.suppress(UnreachableError):
        return slurm_jobs([own_job_id()]).get(own_job_id(), SlurmJob("RUNNING"))
    return SlurmJob("RUNNING")


def _requeue() -> str:
    """Returns why not, if Slurm refuses."""
    answer = subprocess.run(["scontrol", "requeue", own_job_id()], capture_output=True, text=True)
    return f"Slurm didn't requeue it: {answer.stderr.strip()}" if answer.returncode else ""


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
