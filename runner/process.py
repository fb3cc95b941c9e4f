"""What the operating system gives this process, and its children inherit: cores and signals."""

import contextlib
import os
import signal
from collections.abc import Iterator


def usable_cores() -> int:
    """Those that the process is bound to, as by Slurm or `taskset`. macOS binds none."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def signals_blocked(*numbers: int) -> Iterator[None]:
    """A child that is started in here keeps them blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
