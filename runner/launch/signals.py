"""Turning a signal into a wish that the loop grants at the end of a step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from runner.launch.rank_info import is_launched_rank

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
STOPPING = b"\nStopping once this step is saved. Press Ctrl-C again to stop at once.\n"
STOPPING_UNSAVED = b"\nStopping. Press Ctrl-C again to stop at once.\n"


@contextlib.contextmanager
def handling(numbers: tuple[int, ...], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` for these signals. Only the main thread can, so elsewhere nothing changes."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    before = {number: signal.signal(number, lambda n, _: handler(n)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def stop_requests(
    notice: bytes = STOPPING, pass_on: Callable[[], None] = lambda: None
) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the first stop signal so far, or 0. A second Ctrl-C raises."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT:
            if number in received:
                raise KeyboardInterrupt
            os.write(2, notice)
        received.append(number)
        pass_on()

    # A rank of the local launcher ignores Ctrl-C, and gets SIGTERM from the launcher instead.
    heeded = tuple(n for n in STOP_SIGNALS if n != signal.SIGINT or not is_launched_rank())
    with handling(heeded, note):
        held = signal.pthread_sigmask(signal.SIG_UNBLOCK, heeded)
        try:
            yield lambda: received[0] if received else 0
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)


@contextlib.contextmanager
def overhearing() -> Iterator[list[int]]:
    """Yields a list that afterwards holds the stop signals that came, whoever handled them."""
    heard: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield heard
        return
    listening, speaking = os.pipe()
    os.set_blocking(speaking, False)
    with os.fdopen(listening, "rb") as numbers:
        before = signal.set_wakeup_fd(speaking, warn_on_full_buffer=False)
        try:
            yield heard
        finally:
            signal.set_wakeup_fd(before)
            os.write(speaking, b"\0")  # so that there is something to read
            os.close(speaking)
        heard += (number for number in numbers.read1() if number in STOP_SIGNALS)


def hold(*numbers: int) -> None:
    """Keep these signals for `stop_requests`: they end the process neither before nor after it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        signal.signal(number, lambda *_: None)
