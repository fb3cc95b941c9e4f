"""`eval.choices` during training."""

from collections.abc import Mapping

from runner.data.choices import ChoiceSet
from runner.distributed.spans import span, untimed
from runner.train.callbacks.validation import is_validation_step
from runner.train.choice_scoring import choice_accuracies
from runner.train.loop import Callback, Run


class ChoiceAccuracy(Callback):
    """Logs the accuracies on each multiple-choice set after each validation."""

    def __init__(self, sets: Mapping[str, ChoiceSet]) -> None:
        self.sets = sets

    def on_step(self, run: Run) -> None:
        if self.sets and is_validation_step(run):
            with span("choices"), untimed():
                run.row |= choice_accuracies(run.trainer.pipeline, self.sets, run.config)
