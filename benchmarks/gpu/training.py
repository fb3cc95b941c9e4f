"""Running Lockstep inside a worker, where a step that isn't finite is a failure."""

import math
from collections.abc import Mapping
from pathlib import Path

from runner import api

Rows = list[dict[str, float]]


def train(run_dir: Path, *overrides: str) -> Rows:
    """The metrics of a run without validation. Its folder's parent holds the data cache."""
    places = [f"run_dir={run_dir}", f"data.cache_dir={run_dir.parent / 'cache'}"]
    rows = api.run([*places, "data.split=[1,0,0]", "wandb.mode=disabled", *overrides]).metrics
    for row in rows:
        require_update(row)
    return rows


def require_update(row: Mapping[str, float | None]) -> None:
    """In `metrics.jsonl`, a value that isn't finite is null."""
    loss, norm = row.get("train/loss"), row.get("train/grad_norm")
    if row.get("train/skipped") or not all(
        v is not None and math.isfinite(v) for v in (loss, norm)
    ):
        raise FloatingPointError(
            f"step {row['step']} was skipped or isn't finite: loss {loss}, gradient norm {norm}"
        )
