"""Where a step's time goes: named ranges for the profiler, and phases for the metrics."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextvars import ContextVar

import torch

PHASES = (
    "data",
    "forward",
    "backward",
    "communication",
    "clip",
    "optimizer",
    "ema",
    "logging",
    "save",
)

_stopwatch: "ContextVar[Stopwatch | None]" = ContextVar("stopwatch", default=None)


@contextlib.contextmanager
def span(name: str, phase: str | None = None, *, timed_on_gpu: bool = True) -> Iterator[None]:
    """A range in the profile, if one is being taken, whose time counts towards `phase`.

    On a GPU that costs two events. Without `timed_on_gpu`, it counts towards the phase around it.
    """
    # Private, but `record_function` itself costs microseconds even when nothing is recording.
    profiling = torch.autograd.profiler._is_profiler_enabled
    stopwatch = _stopwatch.get() if phase else None
    if stopwatch and stopwatch.on_gpu and not timed_on_gpu:
        stopwatch = None
    outer = stopwatch.switch(phase) if stopwatch else None
    with torch.profiler.record_function(name) if profiling else contextlib.nullcontext():
        yield
    if stopwatch:
        stopwatch.switch(outer)


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Spans inside count towards no phase."""
    token = _stopwatch.set(None)
    try:
        yield
    finally:
        _stopwatch.reset(token)


class Stopwatch:
    """Adds up the time of each phase. A phase inside another counts for the inner one alone.

    On a GPU it records CUDA events, so it never causes a host sync; what the GPU hasn't
    reached yet counts towards the next reading.
    """

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._marks: deque[tuple[float | torch.cuda.Event, str | None]] = deque()
        self._phase: str | None = None
        self._seconds: dict[str | None, float] = defaultdict(float)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _stopwatch.set(self)
        try:
            yield
        finally:
            _stopwatch.reset(token)

    def switch(self, phase: str | None) -> str | None:
        """Start counting for `phase`, and return the phase that ends."""
        now = torch.cuda.Event(enable_timing=True) if self.on_gpu else time.perf_counter()
        if not isinstance(now, float):
            now.record()
        self._marks.append((now, phase))
        ended, self._phase = self._phase, phase
        return ended

    def read(self) -> dict[str, float]:
        """The seconds of each phase since the last reset."""
        while len(self._marks) > 1:
            (start, phase), (stop, _) = self._marks[0], self._marks[1]
            if isinstance(stop, float):
                assert isinstance(start, float)
                self._seconds[phase] += stop - start
            elif stop.query():
                assert not isinstance(start, float)
                self._seconds[phase] += start.elapsed_time(stop) / 1000
            else:
                break
            self._marks.popleft()
        return {phase: self._seconds[phase] for phase in PHASES}

    def reset(self) -> None:
        self.read()
        self._seconds.clear()
