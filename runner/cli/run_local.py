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
from runner.launch.ranks import is_leader
from runner.launch.signals import overhearing
from runner.runs.points import Point, label
from runner.runs.records import Ledger, Outcome
from runner.runs.states import ACTIVE, JobState, ledger_states

log = logging.getLogger(__name__)


def run_alone(point: Point) -> None:
    """A training is recorded at its end, so that a refused command leaves everything as it was."""
    config, ledger = point.request.config, point.ledger
    if config.task != "train" or not is_leader():
        run(point.request)
        return
    before = ledger_states([ledger])[ledger]
    if before.state == "queued" or (before.state in ACTIVE and before.slurm_id):
        job = f"job {before.slurm_id}" if before.slurm_id else "a sweep"
        raise InputError(
            f"run_dir={config.run_dir} is in use by {job}, which is {before.state}; "
            "stop that one, or choose another run_dir"
        )
    size = ledger.metrics_size()

    def record(outcome: Outcome) -> None:
        had_nothing_to_do = before.is_success and size == ledger.metrics_size()
        if ledger.folder.exists() and not (had_nothing_to_do and outcome.is_success):
            with contextlib.suppress(OSError):  # a full disk must not hide what happened
                ledger.open(point.order(before))
                ledger.write(outcome)

    try:
        record(Outcome.of_result(config.task, config, run(point.request)))
    except InputError:
        raise
    except BaseException as error:
        record(Outcome.of_error(error))
        raise


def run_points(points: Sequence[Point], before: Mapping[Ledger, JobState]) -> None:
    """A point that fails doesn't stop the others. A signal does."""
    for point in points:
        if point.request.config.launcher.dry_run:
            log.info("would run %s", point.ledger.folder)
    waiting = [point for point in points if not point.request.config.launcher.dry_run]
    count, process = len(waiting), (socket.gethostname(), os.getpid())
    try:
        for point in waiting:
            point.ledger.open(point.order(before[point.ledger], process=process))
        while waiting:
            point = waiting.pop(0)
            log.info("\n== point %d of %d: %s", count - len(waiting), count, label(point.swept))
            with overhearing() as signals:
                _run_point(point)
            if signals:  # in its last step, so the point finished all the same
                raise SignalledError(signals[0])
    finally:
        for point in waiting:  # their turn won't come
            point.ledger.open(point.order(before[point.ledger]))


def _run_point(point: Point) -> None:
    request, ledger = point.request, point.ledger
    ledger.write(Outcome(state="running"))
    try:
        ledger.write(Outcome.of_result(ledger.task, request.config, task_of(request).main(request)))
    except BaseException as error:
        ledger.write(Outcome.of_error(error))
        if isinstance(error, KeyboardInterrupt | SignalledError):
            raise
        details = error if isinstance(error, CommandError) else traceback.format_exc()
        print(f"error: {details}", file=sys.stderr)
