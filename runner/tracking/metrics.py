"""`metrics.jsonl`, the record of a run."""

import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"


class MetricsFile:
    """Appends rows after `step`. Later rows are from before a crash, and will be made again."""

    def __init__(self, run_dir: Path, step: int) -> None:
        path = run_dir / METRICS
        keep = max((end for end, row in _rows(path) if row["step"] <= step), default=0)
        if not keep and any(_rows(path)):
            spare = (path.with_suffix(f".{n}.jsonl") for n in itertools.count(1))
            kept = path.rename(next(name for name in spare if not name.exists()))
            log.warning(
                "there is no checkpoint, so the run starts over; its old rows are in %s", kept
            )
        self._file = path.open("ab", buffering=0)
        self._file.truncate(keep)

    def write(self, row: Mapping[str, float]) -> None:
        strict = {key: value if math.isfinite(value) else None for key, value in row.items()}
        self._file.write(json.dumps(strict).encode() + b"\n")

    def sync(self) -> None:
        """Called before a checkpoint counts, so that no step before it can go missing."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_metrics(run_dir: Path) -> Iterator[dict[str, Any]]:
    return (row for _, row in _rows(run_dir / METRICS))


def _rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole row, with the offset at which it ends. A crash may leave half a row."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and "step" in row:
                yield file.tell(), row
