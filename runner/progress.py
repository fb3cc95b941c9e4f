"""Showing a long pass over files: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich import progress
from rich.filesize import decimal

log = logging.getLogger(__name__)

SECONDS_BEFORE_BAR = 0.5
SECONDS_BETWEEN_LINES = 5

Advance = Callable[[int], None]


@contextlib.contextmanager
def showing_progress(activity: str, total: int) -> Iterator[Advance]:
    """Gives the function to call with each count of bytes done. A quick pass shows nothing."""
    bar = progress.Progress(
        activity,
        progress.BarColumn(24),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        transient=True,
    )
    task, on_terminal = bar.add_task(activity, total=total), sys.stdout.isatty()
    shown = time.monotonic()

    def advance(size: int) -> None:
        nonlocal shown
        bar.advance(task, size)
        waited = time.monotonic() - shown
        if on_terminal and waited >= SECONDS_BEFORE_BAR:
            bar.start()
        elif not on_terminal and waited >= SECONDS_BETWEEN_LINES:
            shown, state = time.monotonic(), bar.tasks[0]
            done, left = decimal(int(state.completed)), timedelta(seconds=state.time_remaining or 0)
            log.info("%s  %s of %s  %s left", activity, done, decimal(total), left)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
