"""Running points on this machine, one after another, with a record of how each went."""

import contextlib
import logging
import os
import socket
import sys
import traceback
from collections.abc import Mapping, Sequence

from runner.cli.validation import run, task_of
from runner.errors import CommandError, InputError, SignalledError
from runner.launch.ranks import is_rank_0
from runner.launch.signals import overhearing
from runner.runs.points import RunPoint, label
from runner.runs.records import JobRecords, JobResult
from runner.runs.states import ACTIVE, JobState, states_of_records

log = logging.getLogger(__name__)


def run_single(point: RunPoint) -> None:
    """A training is recorded at its end, so that a refused command leaves everything as it was."""
    config, records = point.request.config, point.records
    if config.task != "train" or not is_rank_0():
        run(point.request)
        return
    before = states_of_records([records])[records]
    if before.state == "queued" or (before.state in ACTIVE and before.slurm_id):
        job = f"job {before.slurm_id}" if before.slurm_id else "a sweep"
        raise InputError(
            f"run_dir={config.run_dir} is in use by {job}, which is {before.state}; "
            "stop that one, or choose another run_dir"
        )
    size = records.metrics_size()

    def record(result: JobResult) -> None:
        had_nothing_to_do = before.is_success and size == records.metrics_size()
        if records.folder.exists() and not (had_nothing_to_do and result.is_success):
            with contextlib.suppress(OSError):  # a full disk must not hide what happened
                records.open(point.spec(before))
                records.write(result)

    try:
        record(JobResult.of_result(config.task, config, run(point.request)))
    except InputError:
        raise
    except BaseException as error:
        record(JobResult.of_error(error))
        raise


def run_points(points: Sequence[RunPoint], before: Mapping[JobRecords, JobState]) -> None:
    """A point that fails doesn't stop the others. A signal does."""
    for point in points:
        if point.request.config.launcher.dry_run:
            log.info("would run %s", point.records.folder)
    waiting = [point for point in points if not point.request.config.launcher.dry_run]
    count, process = len(waiting), (socket.gethostname(), os.getpid())
    try:
        for point in waiting:
            point.records.open(point.spec(before[point.records], process=process))
        while waiting:
            point = waiting.pop(0)
            log.info("\n== point %d of %d: %s", count - len(waiting), count, label(point.swept))
            with overhearing() as signals:
                _run_point(point)
            if signals:  # in its last step, so the point finished all the same
                raise SignalledError(signals[0])
    finally:
        for point in waiting:  # their turn won't come
            point.records.open(point.spec(before[point.records]))


def _run_point(point: RunPoint) -> None:
    request, records = point.request, point.records
    records.write(JobResult(state="running"))
    try:
        records.write(
            JobResult.of_result(records.task, request.config, task_of(request).main(request))
        )
    except BaseException as error:
        records.write(JobResult.of_error(error))
        if isinstance(error, KeyboardInterrupt | SignalledError):
            raise
        details = error if isinstance(error, CommandError) else traceback.format_exc()
        print(f"error: {details}", file=sys.stderr)
