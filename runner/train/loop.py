"""The training loop. Whatever happens around a step is a callback.

    once in a launch   running, on_start
    in each step       before_step, `Trainer.backward` with rank_values, `Trainer.update`, on_step

Each method is called for all callbacks, by their `Order`, before the next. For example, this one
logs a metric, and works as it is with `callbacks=file.py:Steps`:

    class Steps(Callback):
        def on_step(self, run):
            run.log("steps_left", run.last_step - run.step)

A built-in callback is listed in `job/train.py`, and saves state by being `Stateful` (`state.py`).
"""

import contextlib
import enum
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, SupportsFloat

from runner.data.sample import Samples
from runner.errors import DivergedError, InputError
from runner.pipeline.model import check_gradient_copies
from runner.train.divergence import explain_step
from runner.train.trainer import StepStats, Trainer

AFTER_DIVERGENCE = (
    "Any earlier checkpoints are kept: resume from one with checkpoint.branch and a lower "
    "optim.lr, or with data.skip"
)


class Run:
    """What callbacks see of a run. It is the same on every rank."""

    # Of the step that has just ended.
    samples: Samples  # this rank's
    stats: StepStats

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.config, self.model = trainer, trainer.config, trainer.model
        self.last_step = trainer.timeline.last_step(trainer.progress)
        self.row: dict[str, float] = {}  # the step's metrics
        self._stop_at = min(self.last_step, self.config.train.stop_at or self.last_step)

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.trainer.progress.step

    @property
    def metrics(self) -> Mapping[str, float]:
        """What has been logged in this step so far, by the names of `metrics.jsonl`."""
        return MappingProxyType(self.row)

    @property
    def is_ending(self) -> bool:
        """Whether the loop takes no further step."""
        return self.step >= self._stop_at

    @property
    def has_diverged(self) -> bool:
        return self.trainer.skipped_in_a_row >= self.config.train.max_skipped

    def is_due(self, every: int | None) -> bool:
        return bool(every and self.step % every == 0)

    def log(self, name: str, value: SupportsFloat) -> None:
        """Add a metric to this step's row, which every tracker gets. A tensor costs a host sync."""
        if not isinstance(name, str):
            raise InputError(f"run.log({name!r}, ...): a metric's name must be a string")
        try:
            self.row[name] = value if isinstance(value, int) else float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"run.log({name!r}, ...) takes one number: {error}") from error

    def stop(self) -> None:
        """End the loop after this step.

        A built-in callback must call it on every rank. For a user's, one rank is enough.
        """
        self._stop_at = self.step


class Order(enum.IntEnum):
    """When a callback is called, relative to the others. Ties keep the order of their list."""

    TIME = enum.auto()  # first, so that a step's time doesn't include the other callbacks
    MEASURE = enum.auto()  # those that log metrics or stop the run
    USER = enum.auto()  # the `callbacks` key, whose code reads those metrics
    RECORD = enum.auto()  # the step's row is complete
    JUDGE = enum.auto()  # it is settled whether the run ends with this step
    SAVE = enum.auto()  # it is settled whether the run has failed
    LAST = enum.auto()  # slow work that a checkpoint shouldn't wait for


class Callback:
    """Each method is called on every rank, for one callback after another."""

    order = Order.MEASURE  # those of the `callbacks` key all run at `USER`, as they are listed

    def running(self, run: Run) -> contextlib.AbstractContextManager[object]:
        """A context that lasts as long as the loop."""
        return contextlib.nullcontext()

    def on_start(self, run: Run) -> None:
        """Called before the first step of each launch, after `load_state_dict` on a resume."""

    def before_step(self, run: Run) -> None:
        pass

    def rank_values(self) -> Mapping[str, float]:
        """Scalars to add to the step's all-gather. They arrive in `run.stats.by_rank`.

        A decision that is based on those, rather than on a rank's own, is the same on all ranks.
        """
        return {}

    def on_step(self, run: Run) -> None:
        """Called after the optimizer's step."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints save of a user's callback: tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, on a resume."""


def train_loop(run: Run, data: Iterator[Samples], callbacks: Sequence[Callback]) -> None:
    """Train until the run's end, `train.stop_at`, or a callback's `run.stop()`."""
    callbacks = sorted(callbacks, key=lambda callback: callback.order)

    def rank_values() -> dict[str, float]:
        return {k: v for callback in callbacks for k, v in callback.rank_values().items()}

    with contextlib.ExitStack() as contexts:
        for callback in callbacks:
            contexts.enter_context(callback.running(run))
        for callback in callbacks:
            callback.on_start(run)
        has_checked_copies = False
        while not run.is_ending:
            for callback in callbacks:
                callback.before_step(run)
            run.samples = run.trainer.next_batch(data)
            run.stats = run.trainer.backward(run.samples, rank_values)
            if not has_checked_copies and run.stats.finite:  # once in each launch
                check_gradient_copies(run.model)
                has_checked_copies = True
            row = run.trainer.update(run.stats)
            run.row = row | {name: value for name, value in run.row.items() if name not in row}
            for callback in callbacks:
                callback.on_step(run)
            run.row = {}
            if run.has_diverged:
                cause = explain_step(run.trainer, run.samples, run.stats.loss)
                raise DivergedError(
                    f"the gradient was not finite in {run.trainer.skipped_in_a_row} steps in a "
                    f"row, up to step {run.step} (train.max_skipped): {cause}. {AFTER_DIVERGENCE}"
                )
        run.model.data_parallel.wait_for_weights()  # no collective may outlast the loop
