"""The batch process of a Slurm job. It starts the ranks, and decides what their end means.

Run as `python -m runner.launch.slurm.supervisor TASK RUN_DIR srun ...`.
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
from runner.config.launcher import LauncherConfig
from runner.launch.network import slurm_node_address
from runner.launch.signals import handling
from runner.launch.slurm.attempt import ATTEMPT_VARIABLE, STACKS_S, Attempt, Failure
from runner.runs.records import JOBS, JobRecords, JobResult, JobSpec
from runner.runs.slurm_queue import UnreachableError, own_job_id, slurm_jobs

STALL_CHECK_S = 2
EXIT_AFTER_REPORT = "Exited with exit code 1"  # as srun describes a rank that reported its failure


def main(task: str, folder: Path, srun: Sequence[str]) -> int:
    records = JobRecords(folder, task)
    spec = records.read(JobSpec)
    assert spec is not None, f"{records.folder} was removed while its job was queued"
    launcher, counts = spec.request.config.launcher, _counts(records)

    def record(result: JobResult) -> None:
        records.write(result.model_copy(update=counts))
        print(f"job {own_job_id()}: {result.state}  {result.cause}".strip(), flush=True)

    terminated = threading.Event()  # Slurm is ending the job; the ranks have time to save
    with handling((signal.SIGTERM,), lambda _: terminated.set()):
        if (idle := counts["idle_restarts"]) > launcher.max_idle_requeues:
            result = JobResult(
                state="failed",
                cause=f"it was requeued {idle} times in a row without a new checkpoint "
                "(launcher.max_idle_requeues); raise launcher.time_min or launcher.warning_s",
            )
        else:
            record(JobResult(state="running"))
            ending = _run_ranks(records, launcher, srun)
            progressed = _saved_step(records) > counts["first_step"]
            result = ending.result(
                ended_by_slurm=not _is_running() or terminated.is_set(),
                may_retry=progressed or idle < launcher.max_idle_requeues,
            )
        record(result)
        if result.state == "queued" and not terminated.is_set():
            if refusal := _requeue():
                cause = f"{result.cause.removeprefix('requeued after ')}; {refusal}"
                record(JobResult(state="stopped", cause=cause))
            else:
                terminated.wait(60)
    return 0 if result.is_success else 1


def _saved_step(records: JobRecords) -> int:
    return max(saved_steps(checkpoints_of(records.folder)), default=0)


def _counts(records: JobRecords) -> dict[str, int]:
    before = records.read(JobResult)
    step = _saved_step(records)
    idle = before.idle_restarts + 1 if before and before.first_step == step else 0
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return {"restarts": restarts, "idle_restarts": idle, "first_step": step}


@dataclass
class _Ending:
    """What is known once srun has ended."""

    words: dict[str, Any] = field(default_factory=dict)  # the ranks' own
    first_exit: tuple[str, str] | None = None  # which tasks, and how, in srun's words
    due_to: str | None = None  # why Slurm ended the job, which it doesn't say for scancel
    lost_node: str | None = None
    last_line: str = ""

    def hear(self, line: str) -> None:
        self.last_line = line.strip()
        if not self.first_exit and (
            found := re.match(r"srun: error: .*: tasks? (\S+): (.*)", line)
        ):
            self.first_exit = found[1], found[2]
        if found := re.search(r"\*\*\* STEP .* DUE TO ([A-Z ]+[A-Z])", line):
            self.due_to = found[1].lower()
        if found := re.match(r"srun: error: Node failure on (\S+)", line):
            self.lost_node = found[1]

    def result(self, *, ended_by_slurm: bool, may_retry: bool) -> JobResult:
        reported, how = "failure" in self.words, self.first_exit[1] if self.first_exit else ""
        if "result" in self.words and not reported:
            return JobResult.model_validate(self.words["result"])
        if ended_by_slurm and self.due_to:  # if Slurm requeues it, the next start replaces this
            return JobResult(state="stopped", cause=f"Slurm ended it due to {self.due_to}")
        if ended_by_slurm:
            return JobResult(state="cancelled")
        if _killed_by(signal.SIGUSR2, how):  # while Python was still starting
            return JobResult(state="queued", cause="requeued after SIGUSR2")
        if "signal" in self.words and not reported:
            return JobResult(state="queued", cause=f"requeued after {self.words['signal']}")
        cause, _, is_retryable = self._first_failure()
        if is_retryable and may_retry:
            return JobResult(state="queued", cause=f"requeued after a failure: {cause}")
        if is_retryable:
            cause += "; it has used up launcher.max_idle_requeues without a new checkpoint"
        return JobResult(state="failed", cause=cause)

    def _first_failure(self) -> Failure:
        """A rank that dies can't report it, and the others report only a broken connection.

        A rank that reports waits before it exits, so if another exits first, that one died.
        """
        reported = Failure(*self.words["failure"]) if "failure" in self.words else None
        if self.lost_node:
            return Failure(f"node {self.lost_node} failed", None, is_retryable=True)
        if reported and (reported.rank is None or not reported.is_retryable):
            return reported
        if self.first_exit is None:
            return reported or Failure(self.last_line or "it ended without a result", None, False)
        tasks, how = self.first_exit
        if reported and (how == EXIT_AFTER_REPORT or _killed_by(signal.SIGUSR1, how)):
            return reported  # SIGUSR1 is its request for stacks, which a wrapper may not survive
        aborted = _killed_by(signal.SIGABRT, how)
        hint = ", as NCCL's watchdog does after a time-out or an error" if aborted else ""
        hint = ", as happens when memory runs out" if _killed_by(signal.SIGKILL, how) else hint
        return Failure(f"rank {tasks} died: {how}{hint}", None, is_retryable=aborted)


def _killed_by(number: int, how: str) -> bool:
    """Whether srun's description `how` names the signal, or the status that a wrapper gives it."""
    return how.startswith(str(signal.strsignal(number))) or how.endswith(f"code {128 + number}")


def _run_ranks(records: JobRecords, launcher: LauncherConfig, command: Sequence[str]) -> _Ending:
    ending = _Ending()
    # Rank 0 runs on this node. In a container it couldn't ask Slurm for the node's address.
    address = {"MASTER_ADDR": slurm_node_address(os.environ["SLURMD_NODENAME"])}
    with tempfile.TemporaryDirectory(prefix=".", dir=records.folder / JOBS) as folder:
        attempt, env = Attempt(Path(folder)), address | os.environ | {ATTEMPT_VARIABLE: folder}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, errors="replace") as srun:
            if records.is_training:
                watched = (srun, records, attempt, launcher)
                threading.Thread(target=_end_if_stalled, args=watched, daemon=True).start()
            for line in srun.stderr or ():
                print(line, end="", file=sys.stderr, flush=True)
                ending.hear(line)
        ending.words = attempt.words()
    return ending


def _end_if_stalled(
    srun: "subprocess.Popen[str]", records: JobRecords, attempt: Attempt, launcher: LauncherConfig
) -> None:
    """A rank that hangs alone, or all in the same place, runs into no collective's time-out."""
    minutes, what = launcher.startup_min, "no first step in {:g} minutes (launcher.startup_min)"
    size, since = records.metrics_size(), time.monotonic()
    while minutes is None or time.monotonic() < since + minutes * 60:
        time.sleep(STALL_CHECK_S)
        if (now := records.metrics_size()) > size:
            minutes, what = launcher.stall_min, "no step in {:g} minutes (launcher.stall_min)"
            since = time.monotonic()
        size = now
    cause = f"it hung: {what.format(minutes)}; each rank's stack is in its log"
    attempt.tell("failure", Failure(cause, None, is_retryable=True))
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
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
