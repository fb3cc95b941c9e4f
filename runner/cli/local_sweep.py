"""Running a sweep's points on this machine, one after another."""

import logging
import os
import socket
import sys
import traceback
from collections.abc import Mapping, Sequence

from runner.errors import CommandError, SignalledError
from runner.launch.signals import overhearing
from runner.runs.points import RunPoint, label
from runner.runs.records import JobRecords, JobResult
from runner.runs.states import JobState

log = logging.getLogger(__name__)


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
        records.write(JobResult.of_result(records.task, request.config, request.task.main(request)))
    except BaseException as error:
        records.write(JobResult.of_error(error))
        if isinstance(error, KeyboardInterrupt | SignalledError):
            raise
        details = error if isinstance(error, CommandError) else traceback.format_exc()
        print(f"error: {details}", file=sys.stderr)
