"""Running a task in this process, and recording how it ended."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from runner.config.request import Request
from runner.config.unused import unused_keys
from runner.errors import FolderLostError, InputError, reporting_exits, reporting_shortages
from runner.launch.ranks import is_rank_0
from runner.tasks import task_named
from runner.tracking.run_folder import CONFIG, is_locked
from runner.tracking.runs.points import RunPoint
from runner.tracking.runs.records import JobResult
from runner.tracking.runs.states import ACTIVE, states_of_records

log = logging.getLogger(__name__)

Recorder = Callable[[JobResult, BaseException | None], None]  # also gets the error, if any


def run_task(request: Request, record: Recorder | None = None) -> float | None:
    """Every task runs through this: alone, as a point of a sweep, or on a rank of a Slurm job.

    Returns the task's validation loss. Its error is raised after it has been recorded.
    """
    config = request.config
    try:
        with reporting_shortages(), reporting_exits():
            loss = task_named(config.task).main(request)
    except BaseException as error:
        if record and not isinstance(error, FolderLostError):
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                record(JobResult.of_error(error), error)
        raise
    if record:
        record(JobResult.of_result(config.task, config, loss), None)
    return loss


def run_single(point: RunPoint) -> None:
    """A training run is recorded only at its end, so that a refused command changes nothing."""
    record = _recorder(point) if point.records.is_training and is_rank_0() else None
    warn_of_unused_keys(point.request)
    run_task(point.request, record)


def warn_of_unused_keys(*requests: Request) -> None:
    for warning in unused_keys(requests):
        log.warning("%s", warning)


def _recorder(point: RunPoint) -> Recorder:
    """Refuses a folder that a sweep or a Slurm job is using."""
    records = point.records
    before = states_of_records([records])[records]
    if before.state == "queued" or (before.state in ACTIVE and before.slurm_id):
        job = f"job {before.slurm_id}" if before.slurm_id else "a sweep"
        raise InputError(
            f"run_dir={point.request.config.run_dir} is in use by {job}, which is {before.state}; "
            "stop that one, or choose another run_dir"
        )
    size, last_start = records.metrics_size(), _last_start(records.folder)

    def record(result: JobResult, error: BaseException | None) -> None:
        if isinstance(error, InputError) and (
            _last_start(records.folder) == last_start or is_locked(records.folder)
        ):
            return  # it was refused before it trained
        had_nothing_to_do = before.is_success and size == records.metrics_size()
        if records.folder.exists() and not (had_nothing_to_do and result.is_success):
            records.open(point.spec(before))
            records.write(result)

    return record


def _last_start(run_dir: Path) -> int | None:
    """When training last began. A command that is refused earlier doesn't write this file."""
    path = run_dir / CONFIG
    return path.stat().st_mtime_ns if path.exists() else None
