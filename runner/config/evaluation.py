"""The `eval.*` keys."""

from collections.abc import Iterator
from typing import Literal

from runner.config.data import matches
from runner.config.section import (
    COMMAND,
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
    choices: dict[str, PathText] = key(
        {},
        "eval.choices.NAME=PATH logs eval/NAME/accuracy and eval/NAME/accuracy_norm on a "
        "multiple-choice file, whose records have context, choices and answer",
        LITERAL,
        needs_task("train", "eval"),
    )
    split: Literal["valid", "test"] = key(
        "valid", "The split that task=eval scores: valid or test", needs_task("eval"), COMMAND
    )
    out: PathText | None = key(
        None, "A JSON file for the result of task=eval", LITERAL, needs_task("eval"), COMMAND
    )

    def problems(self) -> Iterator[str]:
        for name, path in self.choices.items():
            if next(matches(path), None) is None:
                yield f"eval.choices.{name}: there is no file, folder or glob match {path}"
