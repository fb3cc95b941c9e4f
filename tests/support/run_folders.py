"""Run folders written by hand, for what would take too long to train."""

import json

from runner.config import keys
from runner.config.schema import Config
from runner.tracking.runs.records import JobRecords, JobResult, JobSpec


def write_rows(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_point(folder, swept, losses, state="finished", cause="", **more):
    """A point of 3 steps that has validated after each step so far. Each row has `more`."""
    rows = [
        {"step": step, "tokens": 8 * step, "train/loss": loss, "valid/loss": loss, **more}
        for step, loss in enumerate(losses, 1)
    ]
    write_rows(folder, rows)
    config = keys.replace(Config(), {"train.steps": 3, "run_dir": str(folder), **swept})
    records = JobRecords(folder, "train")
    records.open(JobSpec(config=keys.values(config), swept=swept))
    records.write(JobResult(state=state, cause=cause))
