"""Reading parts of a `metrics.jsonl` that may be far too long to read whole, and still growing."""

import bisect
import json
import math
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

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
