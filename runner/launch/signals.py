"""Signal handlers set a stop flag, which the loop checks after each step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from runner.launch.rank_info import is_launched_rank

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
STOPPING = b"\nStopping once this step is saved. Press Ctrl-C again to stop at once.\n"
STOPPING_UNSAVED = b"\nStopping. Press Ctrl-C again to stop at once.\n"


@contextlib.contextmanager
def handling(numbers: tuple[int, ...], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` for these signals. Only the main thread can, so elsewhere nothing changes."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup, or in a local rank
        numbers = tuple(number for number in numbers if number != signal.SIGHUP)
    before = {number: signal.signal(number, lambda n, _: handler(n)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def stop_requests(
    notice: bytes = STOPPING, forward: Callable[[], None] = lambda: None
) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the first stop signal so far, or 0. A second Ctrl-C raises."""
    received: list[int] = []

    def record(number: int) -> None:
        if number == signal.SIGINT:
            if number in received:
                raise KeyboardInterrupt
            os.write(2, notice)
        received.append(number)
        forward()

    # A rank of the local launcher ignores Ctrl-C, and gets SIGTERM from the launcher instead.
    handled = tuple(n for n in STOP_SIGNALS if n != signal.SIGINT or not is_launched_rank())
    with handling(handled, record):
        held = signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)
        try:
            yield lambda: received[0] if received else 0
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, held)


@contextlib.contextmanager
def recording_signals() -> Iterator[list[int]]:
    """Yields a list that afterwards holds the stop signals that came, whoever handled them."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with os.fdopen(reader, "rb") as numbers:
        before = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        try:
            yield received
        finally:
            signal.set_wakeup_fd(before)
            os.write(writer, b"\0")  # so that there is something to read
            os.close(writer)
        received += (number for number in numbers.read1() if number in STOP_SIGNALS)


def hold(*numbers: int) -> None:
    """Block these signals outside `stop_requests`, so that they never kill the process."""
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        signal.signal(number, lambda *_: None)
