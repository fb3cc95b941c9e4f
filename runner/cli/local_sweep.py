"""Running a sweep's points on this machine, one after another."""

import contextlib
import json
import logging
import os
import shutil
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hydra.core.utils import env_override

from runner.config.references import SNAPSHOTS_VARIABLE, file_to_read
from runner.config.schema import Config
from runner.errors import (
    CommandError,
    FolderLostError,
    SignalledError,
    reporting_exits,
    reporting_shortages,
)
from runner.launch.signals import recording_signals
from runner.launch.slurm.code_snapshot import CodeSnapshot
from runner.tracking.logs import print_line
from runner.tracking.runs.points import RunPoint, label
from runner.tracking.runs.records import JobRecords, JobResult
from runner.tracking.runs.states import JobState

log = logging.getLogger(__name__)


def run_points(points: Sequence[RunPoint], before: Mapping[JobRecords, JobState]) -> None:
    """A point that fails doesn't stop the others. A signal does."""
    for point in points:
        if point.request.config.launcher.dry_run:
            log.info("would run %s", point.records.folder)
    waiting = [point for point in points if not point.request.config.launcher.dry_run]
    if not waiting:
        return
    count, process = len(waiting), (socket.gethostname(), os.getpid())
    try:
        with _frozen_code([point.request.config for point in waiting]):
            for point in waiting:
                point.records.open(point.spec(before[point.records], process=process))
            while waiting:
                point = waiting.pop(0)
                log.info("\n== point %d of %d: %s", count - len(waiting), count, label(point.swept))
                with recording_signals() as signals:
                    _run_point(point)
                if signals:  # it came in the point's last step, so the point still finished
                    raise SignalledError(signals[0])
    except FolderLostError:
        waiting = []  # their folders may be another sweep's by now
        raise
    finally:
        with contextlib.suppress(OSError):  # a full disk must not hide the first error
            for point in waiting:  # they are no longer queued
                point.records.open(point.spec(before[point.records]))


def _run_point(point: RunPoint) -> None:
    request, records = point.request, point.records
    records.write(JobResult(state="running"))
    try:
        with reporting_shortages(), reporting_exits():
            loss = request.task.main(request)
            records.write(JobResult.of_result(records.task, request.config, loss))
    except FolderLostError:
        raise
    except BaseException as error:
        records.write(JobResult.of_error(error))
        if isinstance(error, KeyboardInterrupt | SignalledError):
            raise
        details = error if isinstance(error, CommandError) else traceback.format_exc()
        print_line(f"error: {details}", sys.stderr)


@contextlib.contextmanager
def _frozen_code(configs: Sequence[Config]) -> Iterator[None]:
    """Read the user's code from a snapshot, so that later edits reach none of the points."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as parent:
        snapshot = CodeSnapshot(Path(parent), configs)
        snapshot.write()
        shutil.rmtree(snapshot.folder / "runner")  # this process has imported the original
        copies = {
            str(file_to_read(source)): str(snapshot.folder / copy)
            for source, copy in snapshot.moved.items()
        }
        sys.path.insert(0, str(snapshot.folder))  # the ranks inherit it, and the environment
        try:
            with env_override({SNAPSHOTS_VARIABLE: json.dumps(copies)}):
                yield
        finally:
            sys.path.remove(str(snapshot.folder))
