"""A run's latest values and its curves, read from `metrics.jsonl`.

A curve is a list of bins, each over a range of the file's bytes. A long file is only sampled, but
the metrics of `NEVER_SAMPLED` are found in every row, so that no spike is missed.
"""

import contextlib
import io
import json
import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from runner.tracking.metrics import METRICS, Row, lines_between, row_at, rows_between, size_of
from runner.tracking.reports.panels import RANKS

log = logging.getLogger(__name__)

TAIL_BYTES = 2**15
SPEED_STEPS = 20
SPEEDS = ("perf/step_s", "perf/tokens_per_s", "perf/mfu")
# The losses, the gradient norm and the benchmarks, each with its value.
NEVER_SAMPLED = re.compile(
    rb'"(train/loss|train/grad_norm|(?:valid|eval)/[^"]+)": '
    rb"(null|-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)[,}]"
)


class CurveBin(NamedTuple):
    """A metric over neighbouring rows. Without a finite value there, it has NaN for all three."""

    x: float
    mean: float
    low: float
    high: float
    has_gap: bool = False  # some value wasn't finite

    @classmethod
    def of(cls, x: float, values: list[float]) -> "CurveBin":
        finite = list(filter(math.isfinite, values)) or [math.nan]
        mean = sum(value / len(finite) for value in finite)
        return cls(x, mean, min(finite), max(finite), not all(map(math.isfinite, values)))


@dataclass(frozen=True)
class Curves:
    bins: dict[str, list[CurveBin]] = field(default_factory=dict)
    share_read: float = 1.0


def read_latest(run_dir: Path, validates_every: int) -> Row:
    """The last value of each metric. Speeds are medians of the last steps at the present size."""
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
    alike = [row for row in rows[-SPEED_STEPS:] if row.get(RANKS) == values.get(RANKS)]
    for key in SPEEDS:
        recent = [row.get(key, math.nan) for row in alike]
        if finite := list(filter(math.isfinite, recent)):
            values[key] = statistics.median(finite)
    return values


def read_curves(run_dir: Path, x: str, bins: int, budget: int) -> Curves:
    """Split the file into `bins` ranges, and parse `budget` bytes in all from their starts.

    The rest of each range is only searched, for the metrics in `NEVER_SAMPLED`.
    """
    curves: dict[str, list[CurveBin]] = defaultdict(list)
    with contextlib.suppress(OSError), (run_dir / METRICS).open("rb") as file:
        size = size_of(file)
        whole = size <= budget
        for index in range(bins):
            start, stop = size * index // bins, size * (index + 1) // bins
            rows = list(rows_between(file, start, stop if whole else start + budget // bins))
            if index == bins - 1 and not whole:
                rows += list(rows_between(file, max(start, size - TAIL_BYTES), size))[-1:]
            found = dict(_bins(rows, x))
            if not whole:
                found.update(_searched_bins(lines_between(file, start, stop), x))
            for key, each in found.items():
                if not curves[key] or each.x > curves[key][-1].x:
                    curves[key].append(each)
        return Curves(dict(curves), 1.0 if whole else budget / size)
    return Curves()


def _searched_bins(lines: bytes, x: str) -> Iterable[tuple[str, CurveBin]]:
    """A regular expression finds a few metrics far sooner than JSON's parser reads them all."""
    values: dict[bytes, list[bytes]] = defaultdict(list)
    for key, value in NEVER_SAMPLED.findall(lines):
        values[key].append(value)
    for key, texts in values.items():
        first, last = (find(b'"%s": ' % key) for find in (lines.find, lines.rfind))
        starts = (lines.rfind(b"\n", 0, at) + 1 for at in (first, last))
        ends = [next(rows_between(io.BytesIO(lines), start), {}) for start in starts]
        if math.isfinite(place := sum(row.get(x, math.nan) for row in ends) / 2):
            numbers = [math.nan if text == b"null" else float(text) for text in texts]
            with contextlib.suppress(ValueError):  # a damaged name
                yield json.loads(b'"%s"' % key), CurveBin.of(place, numbers)


def _bins(rows: list[Row], x: str) -> Iterable[tuple[str, CurveBin]]:
    rows = [row for row in rows if math.isfinite(row.get(x, math.nan))]
    for key in dict.fromkeys(key for row in rows for key in row):
        having = [row for row in rows if key in row]
        finite = [row for row in having if math.isfinite(row[key])]
        place = statistics.fmean([row[x] for row in finite or having])
        yield key, CurveBin.of(place, [row[key] for row in having])
