"""Evaluating the held-out sets during training."""

import functools
import logging
import math
from collections.abc import Mapping

from runner.data.iterators import DataIterators, HeldOut
from runner.distributed.spans import span, untimed
from runner.train.divergence import explain_loss
from runner.train.evaluate import evaluate
from runner.train.loop import Callback, Run

log = logging.getLogger(__name__)


def is_validation_step(run: Run) -> bool:
    return run.step == run.last_step or run.is_due(run.config.eval.every)


class Validation(Callback):
    """Logs the validation losses, of the EMA too, and after the last step the test loss."""

    def __init__(self, data: DataIterators) -> None:
        self.data = data
        self.not_finite: str | None = None  # what is wrong with the last step's losses

    def on_step(self, run: Run) -> None:
        if not is_validation_step(run):
            return
        trainer, sets = run.trainer, next(self.data.valid)
        with span("validation"), untimed():
            self._log_losses(run, sets, "loss")
            if trainer.ema is not None:
                with trainer.ema.swapped_in():
                    self._log_losses(run, sets, "ema_loss")
            if run.step == run.last_step and self.data.test is not None:
                self._log_losses(run, {"test": self.data.test}, "loss")
        if "valid" in sets:
            trainer.progress.valid_samples += len(sets["valid"].positions)

    def _log_losses(self, run: Run, sets: Mapping[str, HeldOut], name: str) -> None:
        trainer = run.trainer
        for prefix, samples in sets.items():
            metric = f"{prefix}/{name}"
            forward = functools.partial(
                evaluate, trainer.pipeline, samples, trainer.micro_batch, run.model.objective
            )
            if not (found := forward())["tokens"]:
                log.warning("there is no %s: none of its samples has a labelled token", metric)
                continue
            run.log(metric, found["loss"])
            if run.step == run.last_step and not (math.isfinite(found["loss"]) or self.not_finite):
                cause = explain_loss(run.model, forward)
                self.not_finite = f"the final {metric} is {found['loss']}: {cause}"
