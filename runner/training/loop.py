"""The training loop. Whatever happens around a step is a callback."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from runner.config import batches
from runner.data.iterators import Samples
from runner.errors import DivergedError
from runner.parallel.spans import span
from runner.training.trainer import Gradients, Trainer


class Run:
    """What callbacks see of a run. It is the same on every rank."""

    gradients: Gradients  # of the step that has just ended

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.config, self.model = trainer, trainer.config, trainer.model
        self.last_step = batches.last_step(self.config.train, self.step, trainer.progress.samples)
        self.row: dict[str, float] = {}  # the step's metrics
        self._stop_at = min(self.last_step, self.config.train.stop_at or self.last_step)

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.trainer.progress.step

    @property
    def is_ending(self) -> bool:
        """Whether the loop takes no further step."""
        return self.step >= self._stop_at

    @property
    def has_diverged(self) -> bool:
        return self.trainer.skipped_in_a_row >= self.config.train.max_skipped

    def is_due(self, every: int | None) -> bool:
        return bool(every and self.step % every == 0)

    def log(self, name: str, value: float) -> None:
        """Add a metric to this step's row."""
        self.row[name] = value

    def stop(self) -> None:
        """End the loop after this step. Every rank must call it."""
        self._stop_at = self.step


class Callback:
    """Each method is called on every rank, for one callback after another."""

    def running(self, run: Run) -> contextlib.AbstractContextManager[object]:
        """A context that lasts as long as the loop."""
        return contextlib.nullcontext()

    def before_step(self, run: Run) -> None:
        pass

    def rank_values(self) -> Mapping[str, float]:
        """Scalars to add to the step's all-gather. They arrive in `run.gradients.by_rank`.

        A decision that is based on those, rather than on a rank's own, is the same on all ranks.
        """
        return {}

    def on_step(self, run: Run) -> None:
        """Called after the optimizer's step."""


def train_loop(run: Run, data: Iterator[Samples], callbacks: Sequence[Callback]) -> None:
    """Train until the run's end, `train.stop_at`, or a callback's `run.stop()`."""

    def rank_values() -> dict[str, float]:
        return {k: v for callback in callbacks for k, v in callback.rank_values().items()}

    with contextlib.ExitStack() as contexts:
        for callback in callbacks:
            contexts.enter_context(callback.running(run))
        while not run.is_ending:
            for callback in callbacks:
                callback.before_step(run)
            with span("data", "data"):
                samples = next(data)
            run.gradients = run.trainer.backward(samples, rank_values)
            run.row = run.trainer.update(run.gradients)
            for callback in callbacks:
                callback.on_step(run)
            if run.has_diverged:
                raise DivergedError(
                    f"the gradient was not finite in {run.trainer.skipped_in_a_row} steps in a "
                    f"row, up to step {run.step} (train.max_skipped). Earlier checkpoints are "
                    "kept: resume from one with checkpoint.branch and a lower optim.lr, or with "
                    "data.skip"
                )
        run.model.data_parallel.wait_for_weights()  # no collective may outlast the loop
