"""Where a step's time goes: named ranges for the profiler, and activities for the metrics."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextvars import ContextVar

import torch

ACTIVITIES = (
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
def span(name: str, activity: str | None = None, *, timed_on_gpu: bool = True) -> Iterator[None]:
    """A range in the profile, if one is being taken, whose time counts towards `activity`.

    On a GPU that costs two events. Without `timed_on_gpu`, it counts towards the outer activity.
    """
    # Private, but `record_function` itself costs microseconds even when nothing is recording.
    profiling = torch.autograd.profiler._is_profiler_enabled
    stopwatch = _stopwatch.get() if activity else None
    if stopwatch and stopwatch.on_gpu and not timed_on_gpu:
        stopwatch = None
    outer = stopwatch.switch(activity) if stopwatch else None
    with torch.profiler.record_function(name) if profiling else contextlib.nullcontext():
        yield
    if stopwatch:
        stopwatch.switch(outer)


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Spans inside count towards no activity."""
    token = _stopwatch.set(None)
    try:
        yield
    finally:
        _stopwatch.reset(token)


class Stopwatch:
    """Adds up the time of each activity. An activity inside another counts for the inner one alone.

    On a GPU it records CUDA events, so it never causes a host sync; what the GPU hasn't
    reached yet counts towards the next reading.
    """

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._marks: deque[tuple[float | torch.cuda.Event, str | None]] = deque()
        self._activity: str | None = None
        self._seconds: dict[str | None, float] = defaultdict(float)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _stopwatch.set(self)
        try:
            yield
        finally:
            _stopwatch.reset(token)

    def switch(self, activity: str | None) -> str | None:
        """Start counting for `activity`, and return the activity that ends."""
        now = torch.cuda.Event(enable_timing=True) if self.on_gpu else time.perf_counter()
        if not isinstance(now, float):
            now.record()
        self._marks.append((now, activity))
        ended, self._activity = self._activity, activity
        return ended

    def read(self) -> dict[str, float]:
        """The seconds of each activity since the last reset."""
        while len(self._marks) > 1:
            (start, activity), (stop, _) = self._marks[0], self._marks[1]
            if isinstance(stop, float):
                assert isinstance(start, float)
                self._seconds[activity] += stop - start
            elif stop.query():
                assert not isinstance(start, float)
                self._seconds[activity] += start.elapsed_time(stop) / 1000
            else:
                break
            self._marks.popleft()
        return {activity: self._seconds[activity] for activity in ACTIVITIES}

    def reset(self) -> None:
        self.read()
        self._seconds.clear()
