"""Showing how training goes: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5


class ProgressDisplay:
    def __init__(self, step: int, last: int) -> None:
        self.first, self.last = step, last
        self.started, self.printed = time.monotonic(), -float("inf")
        columns = ("step", MofNCompleteColumn(), BarColumn(24), TextColumn("{task.description}"))
        self.bar = Progress(*columns, refresh_per_second=2) if sys.stdout.isatty() else None
        if self.bar is not None:
            self.task = self.bar.add_task("", total=last, completed=step)
            self.bar.start()

    def write(self, row: Mapping[str, float]) -> None:
        step, now = int(row["step"]), time.monotonic()
        left = timedelta(
            seconds=round((now - self.started) / (step - self.first) * (self.last - step))
        )
        text = (
            f"loss {row['train/loss']:.4f}  {row['perf/tokens_per_s']:,.0f} tokens/s  {left} left"
        )
        if self.bar is not None:
            self.bar.update(self.task, completed=step, description=text)
        if now - self.printed >= SECONDS_BETWEEN_LINES or step == self.last:
            self.printed = now
            log.log(
                logging.DEBUG if self.bar else logging.INFO, "step %d/%d  %s", step, self.last, text
            )
        if row["train/skipped"]:
            log.info("step %d skipped: its gradient is not finite", step)
        if scores := [key for key in row if key.startswith(("valid/", "test/"))]:
            log.info("step %d  %s", step, "  ".join(f"{key} {row[key]:.4f}" for key in scores))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()
