"""A rank of a submitted job. srun starts it as `python SNAPSHOT TASK RUN_DIR`.

It reads its request from the job's record, runs the task, and reports how that ended to the
supervisor (`launch/slurm/supervisor.py`), which writes the record and may requeue the job.
"""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import runner
from runner.errors import SignalledError, details_of, is_infrastructure_fault, suspects_of
from runner.launch.rank_info import RankInfo, rank_info_from_environment
from runner.launch.signals import hold
from runner.launch.slurm.attempt import ATTEMPT_VARIABLE, STACKS_S, Attempt, Failure

if TYPE_CHECKING:
    from runner.config.request import Request


def main() -> int:
    task, folder = sys.argv[1], Path(sys.argv[2])
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until it can write this rank's stack
    # Training handles these after a step. Tasks that can't save ignore the time limit's warning.
    hold(signal.SIGUSR2, *([signal.SIGTERM] if task == "train" else []))

    # Only now, as a signal during these slow imports would have killed the rank.
    from runner.cli.run_local import run_task
    from runner.tracking.logs import rank_log_path, set_up_console
    from runner.tracking.runs.records import TOKENIZE, JobRecords, JobResult, JobSpec
    from runner.tracking.runs.states import own_job_id

    rank_info = rank_info_from_environment() or RankInfo()
    attempt, records = Attempt(Path(os.environ[ATTEMPT_VARIABLE])), JobRecords(folder, task)
    attempt.check_in(rank_info.rank)
    set_up_console(prints=rank_info.rank == 0)
    faulthandler.enable()
    try:
        (log := rank_log_path(folder, rank_info.rank)).parent.mkdir(exist_ok=True)
        faulthandler.register(signal.SIGUSR1, log.open("a"))
        spec = records.read(JobSpec)
        assert spec is not None
        _work_in(spec.cwd)
        if records.is_tokenizing:  # it saves its progress as it works, so it can stop at any time
            _raise_on(signal.SIGUSR2, signal.SIGTERM)
        request = spec.request
        loss = (_tokenize if task == TOKENIZE else run_task)(request)
        if rank_info.rank == 0:
            attempt.report("result", JobResult.of_result(task, request.config, loss).model_dump())
    except SignalledError as error:
        # A status above 0 would have srun kill the ranks that are still closing their files.
        attempt.report("signal", error.signal.name)
    except BaseException as error:
        where = f"rank {rank_info.rank} failed: " if rank_info.world_size > 1 else ""
        cause = JobResult.of_error(error, where).cause
        suspects = suspects_of(error, rank_info.rank)
        failure = Failure(cause, rank_info.rank, is_infrastructure_fault(error), suspects)
        if attempt.post_failure(rank_info.rank, failure):
            print(f"error: {where}{details_of(error)}", file=sys.stderr, flush=True)
            if rank_info.world_size > 1:
                _ask_for_stacks(own_job_id())
        time.sleep(STACKS_S if rank_info.world_size > 1 else 0)
        os._exit(1)  # without waiting for threads that are stuck on a dead rank
    return 0


def _tokenize(request: "Request") -> None:
    from runner.data.preprocessing.corpus import prepare_corpus
    from runner.job.prepare import fetch

    config = request.config
    workers = config.prepare.workers or config.launcher.prepare_cpus
    prepare_corpus(config.data, fetch(request), workers)


def _raise_on(*numbers: signal.Signals) -> None:
    def stop(number: int, _frame: object) -> None:
        raise SignalledError(number)

    for number in numbers:
        signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _work_in(folder: str) -> None:
    """Change to the folder in which the command was typed, but keep importing the snapshot."""
    snapshot = str(Path(runner.__file__).parent.parent)
    os.chdir(folder)
    sys.path.append(folder)
    paths = [snapshot, *filter(None, [os.environ.get("PYTHONPATH")]), folder]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONSAFEPATH="1")  # for its children
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # all was fetched at submission


def _ask_for_stacks(job_id: str | None) -> None:
    """Have all ranks log their stacks, which after a time-out show who was stuck and where."""
    step = f"{job_id}.{os.environ['SLURM_STEP_ID']}"
    with contextlib.suppress(FileNotFoundError):  # a container has no scancel
        subprocess.run(["scancel", "--signal=USR1", step], capture_output=True)
