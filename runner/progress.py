"""Showing how far long work is: a bar on a terminal, and plain lines anywhere else."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

SECONDS_BEFORE_BAR = 0.5
SECONDS_BETWEEN_LINES = 5

Advance = Callable[[int], None]


class ProgressDisplay:
    """Counts from `done` up to `total`, and estimates the time that is left.

    Work that ends quickly shows nothing, unless `always` asks for its first and last line.
    """

    def __init__(
        self,
        activity: str,
        total: int,
        *,
        done: int = 0,
        in_bytes: bool = False,
        always: bool = False,
        stderr: bool = False,
    ) -> None:
        self.activity, self.total, self.first, self.done = activity, total, done, done
        self.in_bytes, self.always, self.stderr = in_bytes, always, stderr
        self.on_terminal = (sys.stderr if stderr else sys.stdout).isatty()
        self.started = time.monotonic()
        self.next_line = self.started if always else self.started + SECONDS_BETWEEN_LINES
        self.bar = Progress(
            BarColumn(24),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=stderr),
            refresh_per_second=2,
            transient=not always,
        )
        self.task = self.bar.add_task("", total=total, completed=done)

    def advance(self, amount: int = 1, detail: str = "") -> None:
        """Count `amount` more as done. `detail` is shown beside the count."""
        self.done += amount
        now = time.monotonic()
        if self.on_terminal and (self.always or now - self.started >= SECONDS_BEFORE_BAR):
            self.bar.update(self.task, completed=self.done, description=self._line(detail))
            self.bar.start()
        if now >= self.next_line or (self.always and self.done == self.total):
            self.next_line = now + SECONDS_BETWEEN_LINES
            if self.stderr and not self.on_terminal:
                print(self._line(detail), file=sys.stderr, flush=True)
            else:  # debug messages go to the log file alone, and so leave the bar in peace
                log.log(logging.DEBUG if self.on_terminal else logging.INFO, self._line(detail))

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def _line(self, detail: str) -> str:
        done, total = (decimal(n) if self.in_bytes else n for n in (self.done, self.total))
        seconds_each = (time.monotonic() - self.started) / max(self.done - self.first, 1)
        left = timedelta(seconds=round(seconds_each * max(self.total - self.done, 0)))
        return "  ".join(filter(None, [f"{self.activity} {done}/{total}", detail, f"{left} left"]))


@contextlib.contextmanager
def showing_progress(activity: str, total: int, *, in_bytes: bool = False) -> Iterator[Advance]:
    """Yields a function to call with each amount of work done, as items or `in_bytes`."""
    with contextlib.closing(ProgressDisplay(activity, total, in_bytes=in_bytes)) as display:
        yield display.advance
