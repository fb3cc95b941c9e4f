"""A rank of a submitted job, which srun starts with the task and the run's folder."""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import runner
from runner.errors import CommandError, SignalledError, is_infrastructure_fault
from runner.launch.rank_info import RankInfo, rank_info_from_environment
from runner.launch.signals import hold
from runner.launch.slurm.attempt import ATTEMPT_VARIABLE, STACKS_S, Attempt, Failure
from runner.runs.slurm_queue import own_job_id


def main() -> int:
    task, folder = sys.argv[1], Path(sys.argv[2])
    # Only training can stop with its work saved. It does so after its next step.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until it can write this rank's stack
    hold(signal.SIGUSR2, *([signal.SIGTERM] if task == "train" else []))
    from runner.cli import staging
    from runner.runs.records import JobRecords, JobResult, JobSpec
    from runner.tracking.logs import rank_log_path, set_up_console

    rank_info, attempt = (
        rank_info_from_environment() or RankInfo(),
        Attempt(Path(os.environ[ATTEMPT_VARIABLE])),
    )
    set_up_console(speaks=rank_info.rank == 0)
    (log := rank_log_path(folder, rank_info.rank)).parent.mkdir(exist_ok=True)
    faulthandler.register(signal.SIGUSR1, log.open("a"))
    faulthandler.enable()
    try:
        spec = JobRecords(folder, task).read(JobSpec)
        assert spec is not None
        _work_in(spec.cwd)
        request = spec.request
        loss = (staging.tokenize if task == staging.TOKENIZE else request.task.main)(request)
        if rank_info.rank == 0:
            attempt.tell("result", JobResult.of_result(task, request.config, loss).model_dump())
    except SignalledError as error:
        # A status above 0 would have srun kill the ranks that are still closing their files.
        attempt.tell("signal", error.signal.name)
    except BaseException as error:
        where = f"rank {rank_info.rank} failed: " if rank_info.world_size > 1 else ""
        cause = JobResult.of_error(error, where).cause
        if attempt.tell("failure", Failure(cause, rank_info.rank, is_infrastructure_fault(error))):
            details = error if isinstance(error, CommandError) else traceback.format_exc()
            print(f"error: {where}{details}", file=sys.stderr, flush=True)
            if rank_info.world_size > 1:
                _ask_for_stacks()
        time.sleep(STACKS_S if rank_info.world_size > 1 else 0)
        os._exit(1)  # without waiting for threads that are stuck on a dead rank
    return 0


def _work_in(folder: str) -> None:
    """Go from the frozen code to where the command was typed, but keep importing the former."""
    frozen = str(Path(runner.__file__).parent.parent)
    os.chdir(folder)
    sys.path.append(folder)
    paths = [frozen, *filter(None, [os.environ.get("PYTHONPATH")]), folder]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONSAFEPATH="1")  # for its children
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # all was fetched at submission


def _ask_for_stacks() -> None:
    """The cause may be a time-out, and then the question is where the others are."""
    step = f"{own_job_id()}.{os.environ['SLURM_STEP_ID']}"
    with contextlib.suppress(FileNotFoundError):  # a container has no scancel
        subprocess.run(["scancel", "--signal=USR1", step], capture_output=True)
