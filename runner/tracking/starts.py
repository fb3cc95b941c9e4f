"""`logs/starts.jsonl`: the size of each start of a run, and how long it held its devices.

    {"step": 0, "ranks": 64, "gpus": 64, "seconds": 7200.514}
    {"step": 1200, "ranks": 56, "gpus": 56, "seconds": 93.002}

`metrics.jsonl` can't tell that, as it keeps neither the steps that a failure lost nor the time
between steps. A start may be killed without warning, so rank 0 keeps rewriting its line in place.
"""

import contextlib
import itertools
import json
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

STARTS = "logs/starts.jsonl"
GPU_HOURS, RANK_HOURS = "perf/gpu_hours", "perf/rank_hours"
REFRESH_S = 30  # between steps too, as a start may spend long compiling, saving or hanging
LONGEST_FILE = 2**22


class Start(NamedTuple):
    step: int  # the one after which it began
    ranks: int
    gpus: int  # 0 on CPUs, and fewer than `ranks` if those share them
    seconds: float


def read_starts(run_dir: Path) -> list[Start]:
    """Those whose line is whole. A run of an earlier release has none."""
    starts = []
    with contextlib.suppress(OSError), (run_dir / STARTS).open("rb") as file:
        for line in file.read(LONGEST_FILE).splitlines():
            with contextlib.suppress(
                ValueError, TypeError, KeyError, OverflowError, RecursionError
            ):
                found = json.loads(line)
                start = Start._make(found[name] for name in Start._fields)
                if all(0 <= float(number) == number < math.inf for number in start):
                    starts.append(start)
    return starts


def sizes_of(starts: Sequence[Start]) -> list[int]:
    """The number of ranks at first, and after each change."""
    return [ranks for ranks, _ in itertools.groupby(start.ranks for start in starts)]


def hours_of(starts: Sequence[Start]) -> dict[str, float]:
    """By its metric's name: the GPU-hours or, of a run that never had a GPU, the rank-hours."""
    if any(start.gpus for start in starts):
        return {GPU_HOURS: sum(start.gpus * start.seconds for start in starts) / 3600}
    if starts:
        return {RANK_HOURS: sum(start.ranks * start.seconds for start in starts) / 3600}
    return {}


class StartRecord:
    """The line of the present start, which `began` at that `time.monotonic()`.

    Nothing that goes wrong with the file stops training.
    """

    def __init__(self, run_dir: Path, step: int, ranks: int, gpus: int, began: float) -> None:
        self._path, self._earlier, self._began = run_dir / STARTS, read_starts(run_dir), began
        self._start = Start(step, ranks, gpus, 0.0)
        self._file: int | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            self._offset = os.fstat(self._file).st_size
            if self._offset and os.pread(self._file, 1, self._offset - 1) != b"\n":
                self._offset += os.pwrite(self._file, b"\n", self._offset)  # a crash left half
        except OSError as error:
            self._give_up(error)
        self.update()
        self._thread = threading.Thread(target=self._refresh, name="starts", daemon=True)
        self._thread.start()

    def update(self) -> dict[str, float]:
        """Record the time so far, and return the hours of all starts."""
        with self._lock:
            start = self._start._replace(seconds=time.monotonic() - self._began)
            # With a fixed number of decimals, each line covers the one before it.
            line = '{{"step": {}, "ranks": {}, "gpus": {}, "seconds": {:.3f}}}\n'.format(*start)
            if self._file is not None:
                try:
                    os.pwrite(self._file, line.encode(), self._offset)
                except OSError as error:
                    self._give_up(error)
        return hours_of([*self._earlier, start])

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.update()
        self._close_file()

    def _refresh(self) -> None:
        while not self._closing.wait(REFRESH_S):
            self.update()
            if (file := self._file) is not None:
                with contextlib.suppress(OSError):
                    os.fsync(file)  # or a node that is lost would take the line with it

    def _give_up(self, error: OSError) -> None:
        log.warning("%s can't be written, so it will lack some hours: %s", self._path, error)
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)
