"""The `eval.*` keys."""

from typing import Literal

from runner.config.section import (
    LITERAL,
    Count,
    Index,
    PathText,
    Section,
    key,
)
from runner.config.task import needs_task
from runner.config.training import TRAINS


class EvalConfig(Section):
    every: Index | None = key(
        100, "Steps between validations; null or 0 validates after the last step alone", TRAINS
    )
    batches: Count | None = key(
        8, "Global batches to evaluate, with no sample twice; null evaluates all"
    )
    fixed: bool = key(
        True, "Evaluate the same samples every time, whatever the seed; false reads new ones"
    )
    split: Literal["valid", "test"] = key(
        "valid", "The split that task=eval scores: valid or test", needs_task("eval")
    )
    out: PathText | None = key(
        None, "A JSON file for the result of task=eval", LITERAL, needs_task("eval")
    )
