"""`metrics.jsonl`, the record of a run.

Reading parts of a `metrics.jsonl` that may be far too long to read whole, and still growing.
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

Row = dict[str, float]

LONGEST_LINE = 2**20
USUAL_START = re.compile(rb'\{"step": (\d{1,18}),.*\}\n')


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def rows_between(file: BinaryIO, start: int, stop: float = math.inf) -> Iterator[Row]:
    """The whole rows that begin in a range of bytes. It leaves `file` at the next row."""
    _seek_line(file, start)
    while (at := file.tell()) < stop:
        line = file.readline(LONGEST_LINE)
        if not line.endswith(b"\n") and len(line) < LONGEST_LINE:  # it is still being written
            file.seek(at)
            return
        if (row := _parse(line)) is not None:
            yield row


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


def end_of_step(file: BinaryIO, step: int) -> int:
    """The offset at which the last whole row up to `step` ends."""
    _seek_line(file, offset_of(file, step + 1))
    return file.tell()


def lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    stop = size_of(file)
    for offset in reversed(range(0, stop, LONGEST_LINE)):
        _seek_line(file, offset)
        start = min(file.tell(), stop)
        yield from reversed(file.read(stop - start).splitlines(keepends=True))
        stop = start


def row_at(file: BinaryIO, step: float) -> Row | None:
    offset = offset_of(file, step)
    return next(rows_between(file, offset, offset + LONGEST_LINE), None)


def _seek_line(file: BinaryIO, offset: int) -> None:
    """Go to the first line that begins at or after `offset`."""
    file.seek(max(0, offset - 1))
    if offset > 0:
        file.readline(LONGEST_LINE)


def _parse(line: bytes) -> Row | None:
    """A line's numbers, with NaN for null. Gives None for what isn't a row."""
    try:
        fields = json.loads(line)
        row = {
            key: math.nan if value is None else value + 0  # a bool becomes 0 or 1
            for key, value in fields.items()
            if value is None or isinstance(value, (int, float))
        }
        return row if math.isfinite(row["step"]) else None
    except (ValueError, AttributeError, KeyError, OverflowError, RecursionError):
        return None


log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
SUPERSEDED = "logs/superseded_metrics.jsonl"


class MetricsFile:
    """Appends rows after `step`. Later rows, from before a crash, move to `SUPERSEDED`."""

    def __init__(self, run_dir: Path, step: int) -> None:
        path = run_dir / METRICS
        with path.open("a+b") as file:
            keep = end_of_step(file, step)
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


def _copy_tail(path: Path, start: int, archive: Path) -> None:
    archive.parent.mkdir(exist_ok=True)
    with path.open("rb") as source, archive.open("ab") as target:
        source.seek(start)
        target.writelines(line for line in source if line.endswith(b"\n"))


def read_metrics(run_dir: Path) -> Iterator[dict[str, Any]]:
    """Each whole row. A crash may leave half a row."""
    if (path := run_dir / METRICS).exists():
        with path.open("rb") as file:
            yield from filter(None, map(_whole_row, file))


def last_value(run_dir: Path, key: str) -> float | None:
    """`key` in the last row that has it. The file is searched from its end, without parsing."""
    if not (path := run_dir / METRICS).exists():
        return None
    quoted = json.dumps(key).encode()
    with path.open("rb") as file:
        for line in lines_backwards(file):
            if quoted in line and (row := _whole_row(line)) and key in row:
                value: float | None = row[key]
                return value
    return None


def _whole_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and "step" in row else None
