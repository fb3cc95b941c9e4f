"""Stopping all ranks at the same step when any of them gets a signal."""

import contextlib
from collections.abc import Iterator

from runner.launch.signals import stop_requests
from runner.train.loop import Callback, Order, Run


class StopOnSignal(Callback):
    order = Order.TIME  # its handlers are installed first, and removed after the last save
    signal = 0  # the one that ended the loop

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        with stop_requests() as self._received:
            yield

    def rank_values(self) -> dict[str, float]:
        return {"signal": self._received()}

    def on_step(self, run: Run) -> None:
        self.signal = int(max(run.gradients.by_rank["signal"]))
        if self.signal:
            run.stop()
