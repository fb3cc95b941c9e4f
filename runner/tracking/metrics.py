"""`metrics.jsonl`, the record of a run: one JSON object for each step, in the order of the steps.

    {"step": 1, "samples": 24, "train/loss": 5.52, "train/grad_norm": null, ...}

Rank 0 appends to it (`MetricsFile`). A value that isn't finite is stored as null. Readers meet a
file that is still growing, may end in half a row, and may be too long to parse, so they skip what
isn't a whole row, and find a step by bisection. `read_metrics` and `last_value` give values as they
are stored. The functions that take an open file give numbers alone, with NaN for null.
"""

import bisect
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from runner.errors import FolderLostError
from runner.files import PathGuard

log = logging.getLogger(__name__)

Row = dict[str, float]

LONGEST_LINE = 2**20
USUAL_START = re.compile(rb'\{"step": (\d{1,18}),.*\}\n')

METRICS = "metrics.jsonl"
SUPERSEDED = "logs/superseded_metrics.jsonl"


class MetricsFile:
    """Appends rows after `step`. Later rows, from before a crash, move to `SUPERSEDED`."""

    def __init__(self, run_dir: Path, step: int) -> None:
        path = run_dir / METRICS
        with path.open("a+b") as file:
            _seek_line(file, offset_of(file, step + 1))
            keep = file.tell()  # where the last whole row up to `step` ends
        if not keep and any(read_metrics(run_dir)):
            spare = (path.with_suffix(f".{n}.jsonl") for n in itertools.count(1))
            kept = path.rename(next(name for name in spare if not name.exists()))
            log.warning(
                "there is no checkpoint, so the run starts over; its old rows are in %s", kept
            )
        self._file = path.open("ab", buffering=0)
        if path.stat().st_size > keep:
            _copy_tail(path, keep, run_dir / SUPERSEDED)
        self._file.truncate(keep)
        self._guard = PathGuard(path)

    def write(self, row: Mapping[str, float]) -> None:
        self._check_file()
        strict = {key: value if math.isfinite(value) else None for key, value in row.items()}
        rest = json.dumps(strict).encode() + b"\n"
        try:
            while rest:  # a disk that is nearly full takes only a part
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            error.filename = self._file.name
            raise

    def sync(self) -> None:
        """Called before a checkpoint is committed, so that no row before it can go missing."""
        self._check_file()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._guard.close()
        self._file.close()

    def _check_file(self) -> None:
        if self._guard.is_lost():
            raise FolderLostError(self._guard.path)


def read_metrics(run_dir: Path) -> Iterator[dict[str, Any]]:
    """Every row, or none if there is no file."""
    if (path := run_dir / METRICS).exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parse, file))


def last_value(run_dir: Path, key: str) -> float | None:
    """`key` in the last row that has it. The file is searched from its end, without parsing."""
    if not (path := run_dir / METRICS).exists():
        return None
    quoted = json.dumps(key).encode()
    with path.open("rb") as file:
        for line in _lines_backwards(file):
            if quoted in line and (row := _parse(line)) and key in row:
                value: float | None = row[key]
                return value
    return None


def row_at(file: BinaryIO, step: float) -> Row | None:
    """The row of `step`, or the first one after it."""
    offset = offset_of(file, step)
    return next(rows_between(file, offset, offset + LONGEST_LINE), None)


def rows_between(file: BinaryIO, start: int, stop: float = math.inf) -> Iterator[Row]:
    """The whole rows that begin in a range of bytes. It leaves `file` at the next row."""
    _seek_line(file, start)
    while (at := file.tell()) < stop:
        line = file.readline(LONGEST_LINE)
        if not line.endswith(b"\n") and len(line) < LONGEST_LINE:  # it is still being written
            file.seek(at)
            return
        if (row := _parse(line)) is not None:
            yield _numbers(row)


def lines_between(file: BinaryIO, start: int, stop: int) -> bytes:
    """The lines that begin in a range of bytes, unparsed."""
    _seek_line(file, stop)
    end = file.tell()
    _seek_line(file, start)
    lines = file.read(max(0, end - file.tell()))
    return lines[: lines.rfind(b"\n") + 1]


def offset_of(file: BinaryIO, step: float) -> int:
    """The offset from which `rows_between` begins with `step`, or with the first step above it."""

    def step_at(offset: int) -> float:
        _seek_line(file, offset)
        if usual := USUAL_START.match(file.readline(LONGEST_LINE)):  # spares parsing the rest
            return int(usual[1])
        row = next(rows_between(file, offset, offset + LONGEST_LINE), None)
        return math.inf if row is None else row["step"]

    return bisect.bisect_left(range(size_of(file)), step, key=step_at)


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _parse(line: bytes) -> dict[str, Any] | None:
    """The row as it is stored, or None if the line isn't a whole row."""
    try:
        row: dict[str, Any] = json.loads(line)
        return row if line.endswith(b"\n") and math.isfinite(row["step"]) else None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _numbers(row: Mapping[str, Any]) -> Row:
    return {
        key: math.nan if value is None else value + 0  # a bool becomes 0 or 1
        for key, value in row.items()
        if value is None or isinstance(value, (int, float))
    }


def _lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    stop = size_of(file)
    for offset in reversed(range(0, stop, LONGEST_LINE)):
        _seek_line(file, offset)
        start = min(file.tell(), stop)
        yield from reversed(file.read(stop - start).splitlines(keepends=True))
        stop = start


def _seek_line(file: BinaryIO, offset: int) -> None:
    """Go to the first line that begins at or after `offset`."""
    file.seek(max(0, offset - 1))
    if offset > 0:
        file.readline(LONGEST_LINE)


def _copy_tail(path: Path, start: int, archive: Path) -> None:
    archive.parent.mkdir(exist_ok=True)
    with path.open("rb") as source, archive.open("ab") as target:
        source.seek(start)
        target.writelines(line for line in source if line.endswith(b"\n"))
