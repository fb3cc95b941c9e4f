"""Evaluating the held-out sets during training."""

import logging
from collections.abc import Mapping

from runner.data.iterators import DataIterators, HeldOut
from runner.parallel.spans import span, untimed
from runner.training.evaluate import evaluate
from runner.training.loop import Callback, Run

log = logging.getLogger(__name__)


def is_validation_step(run: Run) -> bool:
    return run.step == run.last_step or run.is_due(run.config.eval.every)


class Validation(Callback):
    """Logs the validation losses, of the EMA too, and after the last step the test loss."""

    def __init__(self, data: DataIterators) -> None:
        self.data = data

    def on_step(self, run: Run) -> None:
        if not is_validation_step(run):
            return
        trainer, sets = run.trainer, next(self.data.valid)
        with span("validation"), untimed():
            _log_losses(run, sets, "loss")
            if trainer.ema is not None:
                with trainer.ema.swapped_in():
                    _log_losses(run, sets, "ema_loss")
            if run.step == run.last_step and self.data.test is not None:
                _log_losses(run, {"test": self.data.test}, "loss")
        if "valid" in sets:
            trainer.progress.valid_samples += len(sets["valid"].positions)


def _log_losses(run: Run, sets: Mapping[str, HeldOut], name: str) -> None:
    for prefix, samples in sets.items():
        found = evaluate(
            run.trainer.pipeline, samples, run.trainer.micro_batch, run.model.objective
        )
        if found["tokens"]:
            run.log(f"{prefix}/{name}", found["loss"])
        else:
            log.warning("there is no %s/%s: none of its samples has a labelled token", prefix, name)
