"""Running a single run on this machine, with a record of how it went."""

import contextlib
import logging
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


def warn_of_unused_keys(request: Request) -> None:
    for warning in unused_keys([request]):
        log.warning("%s", warning)


def run_task(request: Request) -> float | None:
    warn_of_unused_keys(request)
    with reporting_exits():
        return task_named(request.config.task).main(request)


def run_single(point: RunPoint) -> None:
    """A training run is recorded at its end, so that a refused command changes nothing."""
    config, records = point.request.config, point.records
    if not records.is_training or not is_rank_0():
        run_task(point.request)
        return
    before = states_of_records([records])[records]
    if before.state == "queued" or (before.state in ACTIVE and before.slurm_id):
        job = f"job {before.slurm_id}" if before.slurm_id else "a sweep"
        raise InputError(
            f"run_dir={config.run_dir} is in use by {job}, which is {before.state}; "
            "stop that one, or choose another run_dir"
        )
    size, last_start = records.metrics_size(), _last_start(records.folder)

    def record(result: JobResult) -> None:
        had_nothing_to_do = before.is_success and size == records.metrics_size()
        if records.folder.exists() and not (had_nothing_to_do and result.is_success):
            records.open(point.spec(before))
            records.write(result)

    try:
        with reporting_shortages():
            loss = run_task(point.request)
    except FolderLostError:
        raise
    except BaseException as error:
        with contextlib.suppress(OSError):  # a full disk must not hide the first error
            has_trained = _last_start(records.folder) != last_start and not is_locked(
                records.folder
            )
            if has_trained or not isinstance(error, InputError):
                record(JobResult.of_error(error))
        raise
    record(JobResult.of_result(config.task, config, loss))


def _last_start(run_dir: Path) -> int | None:
    """When training last began. A command that is refused earlier doesn't write this file."""
    path = run_dir / CONFIG
    return path.stat().st_mtime_ns if path.exists() else None
