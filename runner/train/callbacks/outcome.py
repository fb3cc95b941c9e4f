"""How a run ends: stopping at a signal, and judging whether it has failed.

A step's loss comes from the weights before its update, so no step tests the last weights. They get
one forward pass of their own, on the last batch that they were updated on.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

from runner.checkpoint.manifest import DIVERGED, FAILED
from runner.data.sample import Samples
from runner.errors import DivergedError
from runner.launch.signals import stop_requests
from runner.train.callbacks.evaluation import Validation
from runner.train.divergence import explain_loss, explain_step, overflowed_weight
from runner.train.loop import AFTER_DIVERGENCE, Callback, Order, Run
from runner.train.state import Snapshot, Stateful


class StopOnSignal(Callback):
    """Stops all ranks after the same step when any of them gets a signal."""

    order = Order.TIME  # its handlers are installed first, and removed after the last save
    signal = 0  # the one that ended the loop

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        with stop_requests() as self._received:
            yield

    def rank_values(self) -> dict[str, float]:
        return {"signal": self._received()}

    def on_step(self, run: Run) -> None:
        self.signal = int(max(run.stats.by_rank["signal"]))
        if self.signal:
            run.stop()


class Outcome(Callback, Stateful):
    """Judges a run at its end. A failure is saved with its last checkpoint, and then raised."""

    order = Order.JUDGE

    def __init__(self, validation: Validation) -> None:
        self.validation = validation
        self.failure: str | None = None
        self.weights_diverged = False  # a run can also fail with usable weights
        self.final_loss: float | None = None  # of the last weights, if they were tried
        self._last_applied: Samples | None = None

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        """Raises once the last save is done, and while the trackers are open to hear of it."""
        yield
        if self.failure is not None:
            advice = AFTER_DIVERGENCE if self.weights_diverged else "The run is saved"
            raise DivergedError(f"{self.failure}. {advice}")

    def on_step(self, run: Run) -> None:
        if run.stats.labelled and not run.row["train/skipped"]:
            self._last_applied = run.samples
        if run.is_ending and not run.has_diverged:
            cause = self._weights_problem(run)
            self.weights_diverged = cause is not None
            self.failure = cause or self._training_problem(run)

    def save(self, snapshot: Snapshot) -> None:
        if self.failure is not None:
            snapshot.values[DIVERGED if self.weights_diverged else FAILED] = self.failure

    def _weights_problem(self, run: Run) -> str | None:
        trainer, cause = run.trainer, overflowed_weight(run.model)
        is_suspect = cause or trainer.skipped_in_a_row or not all(map(math.isfinite, _losses(run)))
        samples = self._last_applied or (run.samples if cause and run.stats.labelled else None)
        # A healthy run that only pauses, perhaps with seconds left to save, is spared the pass.
        if samples is not None and (run.step == run.last_step or is_suspect):
            forward = functools.partial(trainer.evaluate, [samples], trainer.current_micro_batch)
            self.final_loss = forward()["loss"]
            if not math.isfinite(self.final_loss):
                cause = explain_loss(run.model, forward)
        return cause and f"the weights have diverged by step {run.step}: {cause}"

    def _training_problem(self, run: Run) -> str | None:
        trainer, is_last = run.trainer, run.step == run.last_step
        if trainer.skipped_in_a_row and (is_last or not trainer.has_updated):
            what = "the last step" if trainer.has_updated else "every step"
            cause = explain_step(trainer, run.samples, run.stats.loss)
            return f"{what} was skipped: in step {run.step}, {cause}"
        if not is_last:
            return None
        if not trainer.has_updated:
            cause = (
                f"fp16 overflowed until the end, when the loss scale was {trainer.scaler.scale:g}; "
                "lower precision.loss_scale.initial"
                if run.stats.labelled
                else "the batches have no labelled token"
            )
            return f"every step was skipped, so nothing was learned: {cause}"
        return self.validation.not_finite


def _losses(run: Run) -> list[float]:
    """The step's losses that all ranks have alike, which a user's metrics need not be."""
    return [run.row[name] for name in ("train/loss", "valid/loss") if name in run.row]
