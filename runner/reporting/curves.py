"""A run's latest values and its curves, read in bounded time however long the run is."""

import contextlib
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from runner.tracking.metrics import METRICS
from runner.tracking.rows import Row, row_at, rows_between, size_of

log = logging.getLogger(__name__)

TAIL_BYTES = 2**15
SPEED_STEPS = 20
SPEEDS = ("perf/step_s", "perf/tokens_per_s", "perf/mfu")


class Bucket(NamedTuple):
    """A metric over neighbouring rows. Without a finite value there, its last three are NaN."""

    x: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Curves:
    buckets: dict[str, list[Bucket]] = field(default_factory=dict)
    share_read: float = 1.0


def read_latest(run_dir: Path, validates_every: int) -> Row:
    """The last value of each metric. Speeds are medians of the last steps."""
    rows: list[Row] = []
    with contextlib.suppress(OSError), (run_dir / METRICS).open("rb") as file:
        size = size_of(file)
        for tail in (TAIL_BYTES, 64 * TAIL_BYTES):  # a lost node can leave a stretch of zeros
            rows = rows or list(rows_between(file, max(0, size - tail), size))
        if size and not rows:
            log.warning("%r has no whole row to show", str(run_dir / METRICS))
        if rows and validates_every:
            validated = rows[-1]["step"] // validates_every * validates_every
            if 0 < validated < rows[0]["step"] and (row := row_at(file, validated)):
                rows.insert(0, row)
    values = {key: value for row in rows for key, value in row.items()}
    for key in SPEEDS:
        recent = [row.get(key, math.nan) for row in rows[-SPEED_STEPS:]]
        if finite := list(filter(math.isfinite, recent)):
            values[key] = statistics.median(finite)
    return values


def read_curves(run_dir: Path, x: str, validates_every: int, buckets: int, budget: int) -> Curves:
    """Split the file into `buckets` ranges, and read `budget` bytes in all from their starts."""
    curves: dict[str, list[Bucket]] = defaultdict(list)
    with contextlib.suppress(OSError), (run_dir / METRICS).open("rb") as file:
        size = size_of(file)
        whole = size <= budget
        for index in range(buckets):
            start, stop = size * index // buckets, size * (index + 1) // buckets
            rows = list(rows_between(file, start, stop if whole else start + budget // buckets))
            if rows and not whole:
                rows += _next_validation(file, rows[-1]["step"], validates_every)
            if index == buckets - 1 and not whole:
                rows += list(rows_between(file, max(start, size - TAIL_BYTES), size))[-1:]
            for key, bucket in _buckets(rows, x):
                if not curves[key] or bucket.x > curves[key][-1].x:
                    curves[key].append(bucket)
        return Curves(dict(curves), 1.0 if whole else budget / size)
    return Curves()


def _next_validation(file: BinaryIO, step: float, every: int) -> list[Row]:
    """Look up the first validation after `step`, since sampling the file would miss most."""
    row = row_at(file, (step // every + 1) * every) if every else None
    wanted = ("step", "tokens", "valid/")
    return [{key: value for key, value in row.items() if key.startswith(wanted)}] if row else []


def _buckets(rows: list[Row], x: str) -> Iterable[tuple[str, Bucket]]:
    rows = [row for row in rows if math.isfinite(row.get(x, math.nan))]
    for key in dict.fromkeys(key for row in rows for key in row):
        having = [row for row in rows if key in row]
        finite = [row for row in having if math.isfinite(row[key])]
        values = [row[key] for row in finite] or [math.nan]
        place = statistics.fmean([row[x] for row in finite or having])
        mean = sum(value / len(values) for value in values)
        yield key, Bucket(place, mean, min(values), max(values))
