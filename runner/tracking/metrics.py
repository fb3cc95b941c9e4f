"""`metrics.jsonl`, the record of a run."""

import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.errors import FolderLostError
from runner.files import PathGuard
from runner.tracking.rows import end_of_step, lines_backwards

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
