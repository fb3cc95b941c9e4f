"""A Slurm job's batch process: `python -m runner.launch.slurm.supervisor TASK RUN_DIR srun ...`.

Each start of a job records `running`, and runs srun, whose ranks report to an `Attempt`. From those
reports and srun's messages it then records one of:

    finished    rank 0 reported a result (at `train.stop_at`, the state is `stopped`)
    queued      the ranks saved at the time limit's warning, or a GPU or a node failed, or training
                hung. The job requeues itself, and its next start resumes from the last checkpoint
    stopped     Slurm ended it, as for a preemption, and may requeue it
    cancelled   by scancel
    failed      any other error, or `launcher.max_idle_requeues` starts in a row that saved nothing

Under `parallel.dp=auto` it fits the ranks to the nodes of each start (`sizes.py`). It keeps later
starts off a node whose GPU or link has failed (`exclusion.py`).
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

from runner.checkpoint.finding import checkpoints_of, saved_steps
from runner.config.launcher import LauncherConfig
from runner.errors import CommandError, RunError
from runner.launch.rank_info import ANSWERS_AGAIN, SILENT_WARNING
from runner.launch.signals import handling
from runner.launch.slurm import exclusion, scontrol
from runner.launch.slurm.attempt import ATTEMPT_VARIABLE, STACKS_S, Attempt, Failure
from runner.launch.slurm.sbatch import resources
from runner.launch.slurm.sizes import ElasticSize
from runner.tracking.runs.records import JOBS, TOKENIZE, JobRecords, JobResult, JobSpec
from runner.tracking.runs.states import ENDED, SlurmUnreachableError, own_job_id, slurm_jobs

STALL_CHECK_S = 2
AFTER_FAILURE = "requeued after a failure: "
EXIT_AFTER_REPORT = "Exited with exit code 1"  # as srun describes a rank that reported its failure


def main(task: str, folder: Path, srun: Sequence[str]) -> int:
    records = JobRecords(folder, task)
    if (spec := records.read(JobSpec)) is None:
        raise RunError(f"{records.folder} was removed while its job was queued")
    before = records.read(JobResult)
    # Slurm may requeue a job that has finished, for example if it was once preempted.
    if (before and before.is_success) or _is_superseded(spec):
        _say("nothing to do, as it has finished or has been resubmitted")
        return 0
    launcher, first_step = spec.request.config.launcher, _saved_progress(records, spec)
    idle = before.idle_restarts + 1 if before and before.first_step == first_step else 0
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))

    def record(result: JobResult) -> None:
        counts = {"restarts": restarts, "idle_restarts": idle, "first_step": first_step}
        records.write(result.model_copy(update=counts))
        _say(f"{result.state}  {result.cause}".strip())

    excluded: list[str] = []
    terminated = threading.Event()  # Slurm is ending the job; the ranks have time to save
    with handling((signal.SIGTERM,), lambda _: terminated.set()):
        if idle > launcher.max_idle_requeues:
            saved = "saving any tokens" if records.is_tokenizing else "a new checkpoint"
            result = JobResult(
                state="failed",
                cause=f"it was requeued {idle} times in a row without {saved} "
                "(launcher.max_idle_requeues); raise launcher.time_min or launcher.warning_s",
            )
        else:
            record(JobResult(state="running"))
            command = srun if records.is_tokenizing else _sized(srun, spec)
            ending = _run_ranks(records, launcher, command)
            progressed = _saved_progress(records, spec) > first_step
            result = ending.result(
                ended_by_slurm=not _is_running() or terminated.is_set(),
                may_retry=progressed or idle < launcher.max_idle_requeues,
            )
            if result.state in ("queued", "failed") and (faulty := ending.faulty_nodes):
                excluded = _blame(records, spec, faulty, result.cause)
        record(result)
        if result.state != "queued" or terminated.is_set() or scontrol.is_requeued_on_exit():
            return 0 if result.is_success else 1
        if refusal := scontrol.requeue():
            cause = f"{result.cause.removeprefix('requeued after ')}; {refusal}"
            record(JobResult(state="stopped", cause=cause))
        else:
            if excluded and (refusal := scontrol.exclude(excluded)):
                _say(refusal)
            terminated.wait(60)
    return 1


def _say(text: str) -> None:
    print(f"job {own_job_id()}: {text}", flush=True)


def _sized(srun: Sequence[str], spec: JobSpec) -> Sequence[str]:
    """The srun command for the nodes of this start. The user's own options come later, and win."""
    if not (config := spec.request.config).has_auto_dp:
        return srun
    size, nodes = ElasticSize.of(config), int(os.environ["SLURM_JOB_NUM_NODES"])
    ranks, names = size.ranks_on(nodes), os.environ["SLURM_JOB_NODELIST"]
    _say(f"starts {ranks} rank(s) on {names}, which could hold {nodes * size.tasks}")
    return [srun[0], *size.srun_options(nodes), *srun[1:]]


def _blame(records: JobRecords, spec: JobSpec, faulty: Sequence[str], cause: str) -> list[str]:
    """Returns the job's new exclude list."""
    cause = cause.removeprefix(AFTER_FAILURE)
    excluded = exclusion.after_failure(records, resources(spec.request).sbatch, faulty, cause)
    for node in faulty:
        if node not in excluded:
            _say(f"{node} failed, but stays in: sbatch --test-only finds no start without it")
    for each in records.excluded_nodes():
        _say(f"later starts leave out {each.node}: {each.cause}")
    return excluded


@dataclass
class _Ending:
    """What is known once srun has ended."""

    reports: dict[str, Any] = field(default_factory=dict)  # from the ranks
    first_exit: tuple[str, str] | None = None  # which tasks, and how, as srun describes it
    due_to: str | None = None  # why Slurm ended the job, which it doesn't say for scancel
    lost_node: str | None = None
    silent: str | None = None  # the ranks that have gone silent, with their hosts
    faulty_nodes: list[str] = field(default_factory=list)
    last_line: str = ""

    def read_line(self, line: str) -> None:
        """srun tells which task ended first, and why Slurm ended the step, only on stderr."""
        self.last_line = line.strip()
        if not self.first_exit and (
            found := re.match(r"srun: error: .*: tasks? (\S+): (.*)", line)
        ):
            self.first_exit = found[1], found[2]
        if found := re.search(r"\*\*\* STEP .* DUE TO ([A-Z ]+[A-Z])", line):
            self.due_to = found[1].lower()
        if found := re.match(r"srun: error: Node failure on (\S+)", line):
            self.lost_node = found[1]
        if found := re.search(rf"{SILENT_WARNING}(.*) for \S+ s\.|{ANSWERS_AGAIN}", line):
            self.silent = found[1]

    def result(self, *, ended_by_slurm: bool, may_retry: bool) -> JobResult:
        reported, how = "failure" in self.reports, self.first_exit[1] if self.first_exit else ""
        if "result" in self.reports and not reported:
            return JobResult.model_validate(self.reports["result"])
        if ended_by_slurm and self.due_to:  # if Slurm requeues it, the next start replaces this
            return JobResult(state="stopped", cause=f"Slurm ended it due to {self.due_to}")
        if ended_by_slurm:
            return JobResult(state="cancelled")
        if _killed_by(signal.SIGUSR2, how):  # while Python was still starting
            return JobResult(state="queued", cause="requeued after SIGUSR2")
        if "signal" in self.reports and not reported:
            return JobResult(state="queued", cause=f"requeued after {self.reports['signal']}")
        cause, _, is_retryable, _ = self._first_failure()
        if self.silent and self.silent not in cause:  # NCCL's watchdog aborts the healthy ranks
            cause = f"{self.silent} went silent, and then {cause}"
        if is_retryable and may_retry:
            return JobResult(state="queued", cause=AFTER_FAILURE + cause)
        if is_retryable:
            cause += "; it has used up launcher.max_idle_requeues without a new checkpoint"
        return JobResult(state="failed", cause=cause)

    def _first_failure(self) -> Failure:
        """A rank that dies can't report it, and the others report only a broken connection.

        A rank that reports waits before it exits, so if another exits first, that one died.
        """
        reported = Failure(*self.reports["failure"]) if "failure" in self.reports else None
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
    address = {"MASTER_ADDR": scontrol.node_address()}
    with tempfile.TemporaryDirectory(prefix=".", dir=records.folder / JOBS) as folder:
        attempt, env = Attempt(Path(folder)), address | os.environ | {ATTEMPT_VARIABLE: folder}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, errors="replace") as srun:
            if records.is_training:
                watched = (srun, records, attempt, launcher)
                threading.Thread(target=_end_if_stalled, args=watched, daemon=True).start()
            for line in srun.stderr or ():
                print(line, end="", file=sys.stderr, flush=True)
                ending.read_line(line)
        ending.reports = attempt.reports()
        # Slurm itself keeps a node that it has lost away, until that is repaired.
        if not ending.lost_node and "result" not in ending.reports:
            ending.faulty_nodes = attempt.faulty_nodes()
    return ending


def _end_if_stalled(
    srun: "subprocess.Popen[str]", records: JobRecords, attempt: Attempt, launcher: LauncherConfig
) -> None:
    """Catch the hangs that no collective's time-out does: of a lone rank, or of all ranks."""
    minutes, what = launcher.startup_min, "no first step in {:g} minutes (launcher.startup_min)"
    size, waited_s = records.metrics_size(), 0
    while minutes is None or waited_s < minutes * 60:
        time.sleep(STALL_CHECK_S)
        waited_s += STALL_CHECK_S  # a clock would also count the time that the job is suspended
        if (now := records.metrics_size()) > size:
            minutes, what = launcher.stall_min, "no step in {:g} minutes (launcher.stall_min)"
            waited_s = 0
        size = now
    cause = f"it hung: {what.format(minutes)}; each rank's stack is in its log"
    attempt.report("failure", Failure(cause, None, is_retryable=True))
    srun.send_signal(signal.SIGUSR1)  # which srun passes on
    time.sleep(STACKS_S)
    srun.terminate()  # on which it kills the ranks


def _saved_progress(records: JobRecords, spec: JobSpec) -> int:
    """The last checkpoint's step or, for tokenizing, the size of the unfinished output."""
    if not records.is_tokenizing:
        return max(saved_steps(checkpoints_of(records.folder)), default=0)
    from runner.data.preprocessing.cache import TokenCache

    config, size = spec.request.config, 0
    out = config.prepare.out if records.task != TOKENIZE else None
    with contextlib.chdir(spec.cwd):
        prefix = (
            Path(out).expanduser().absolute() if out else TokenCache.of(config.data).prefix("any")
        )
    for path in prefix.parent.glob(".*/*"):  # unfinished outputs are in hidden folders
        with contextlib.suppress(OSError):  # another job may finish its own output meanwhile
            size += path.stat().st_size
    return size


def _is_superseded(spec: JobSpec) -> bool:
    """Whether the run has been submitted again, as a job that is still queued or running."""
    if spec.slurm_id is None or spec.slurm_id == own_job_id():
        return False
    newer = slurm_jobs([spec.slurm_id]).get(spec.slurm_id)
    return newer is not None and newer.state not in ENDED


def _is_running() -> bool:
    """Whether Slurm has the job as running. Requeueing a cancelled job would revive it."""
    with contextlib.suppress(SlurmUnreachableError, KeyError):
        return slurm_jobs([own_job_id()])[own_job_id()].state == "RUNNING"
    return True


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
    except (CommandError, OSError) as error:  # such as a full disk
        sys.exit(f"error: {error}")
