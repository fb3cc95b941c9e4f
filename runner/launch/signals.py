"""Turning a signal into a wish that the loop grants at the end of a step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from runner.launch.seat import is_launched_rank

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
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the first stop signal so far, or 0. A second Ctrl-C raises."""
    received: list[int] = []

    def note(number: int) -> None:
        if number == signal.SIGINT:
            if number in received:
                raise KeyboardInterrupt
            os.write(2, STOPPING)
        received.append(number)

    # A rank of the local launcher ignores Ctrl-C, and gets SIGTERM from the launcher instead.
    heeded = tuple(n for n in STOP_SIGNALS if n != signal.SIGINT or not is_launched_rank())
    with handling(heeded, note):
        held = signal.pthread_sigmask(signal.SIG_UNBLOCK, heeded)
        try:
            yield lambda: received[0] if received else 0
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)


def hold(*numbers: int) -> None:
    """Keep these signals for `stop_requests`: they end the process neither before nor after it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        signal.signal(number, lambda *_: None)
