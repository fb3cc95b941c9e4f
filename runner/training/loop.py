"""The one training loop."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from runner.checkpoint.saving import is_milestone
from runner.config import batches
from runner.config.checkpoint import CheckpointConfig
from runner.data.iterators import DataIterators, HeldOut
from runner.errors import DivergedError
from runner.parallel.spans import span
from runner.tracking.speed import Speedometer
from runner.training.evaluate import evaluate
from runner.training.trainer import Trainer


@dataclass(frozen=True)
class Step:
    """A finished step, and what all ranks agreed to do after it."""

    row: dict[str, float]
    validated: bool
    save: bool
    keep: int | None  # how many checkpoints to keep after that
    pin: bool  # the checkpoint is never to be pruned
    signal: int  # the signal that ends the loop here, or 0


def train_steps(
    trainer: Trainer, data: DataIterators, speed: Speedometer, signalled: Callable[[], int]
) -> Iterator[Step]:
    """Yield each step until the run's end, `train.stop_at` or a signal to any rank."""
    config, progress = trainer.config, trainer.progress
    last = batches.last_step(config.train, progress.step, progress.samples)
    stop = min(last, config.train.stop_at or last)
    saved_at = time.monotonic()

    def notes() -> dict[str, float]:
        minutes = (time.monotonic() - saved_at) / 60
        return {"signal": signalled(), "minutes": minutes, **speed.notes()}

    signal = 0
    while progress.step < stop and not signal:
        speed.start()
        with span("data", "data"):
            samples = next(data.train)
        gradients = trainer.backward(samples, notes)
        row = trainer.update(gradients) | speed.metrics(gradients.tokens, gradients.notes)
        if validated := progress.step == last or _falls_on(progress.step, config.eval.every):
            row |= _validate(trainer, next(data.valid))
        if progress.step == last and data.test is not None:
            row["test/loss"] = evaluate(trainer.pipeline, data.test, trainer.micro_batch).loss
        speed.stopwatch.reset()  # scoring is no part of a step

        signal = int(max(gradients.notes["signal"]))
        pin = is_milestone(config.checkpoint, progress.step) or _is_last_before_decay(trainer)
        overdue = max(gradients.notes["minutes"]) >= (
            config.checkpoint.every_minutes or float("inf")
        )
        due = overdue or _falls_on(progress.step, config.checkpoint.every)
        save = pin or due or bool(signal) or progress.step == stop
        diverged = trainer.skipped_in_a_row >= config.train.max_skipped
        keep = _checkpoints_to_keep(config.checkpoint, gradients.finite, progress.step == last)
        yield Step(row, validated, save and not diverged, keep, pin, signal)
        if diverged:
            raise DivergedError(
                f"the gradient was not finite in {trainer.skipped_in_a_row} steps in a row, "
                f"up to step {progress.step} (train.max_skipped). Earlier checkpoints are kept: "
                "go on from one with checkpoint.branch and a lower optim.lr, or with data.skip"
            )
        if save:
            saved_at = time.monotonic()


def _falls_on(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


def _checkpoints_to_keep(config: CheckpointConfig, finite: bool, finished: bool) -> int | None:
    """Weights that give no finite gradient must not push the last good ones out.

    The newest weights haven't shown yet which kind they are, so a spare stays until the end.
    """
    if config.keep is None or not finite:
        return None
    return config.keep if finished else max(config.keep, 2)


def _is_last_before_decay(trainer: Trainer) -> bool:
    """From this step's checkpoint, a warm-up-stable-decay run can go on to any other length."""
    samples = trainer.progress.samples
    following = batches.samples_after(trainer.config.train, 1, samples)
    return (
        trainer.config.schedule.name == "wsd"
        and samples <= trainer.lr_schedule.decay_start < following
    )


def _validate(trainer: Trainer, sets: Mapping[str, HeldOut]) -> dict[str, float]:
    def losses(name: str) -> dict[str, float]:
        return {
            f"{prefix}/{name}": evaluate(trainer.pipeline, samples, trainer.micro_batch).loss
            for prefix, samples in sets.items()
        }

    with span("validation"):
        row = losses("loss")
        if trainer.ema is not None:
            with trainer.ema.swapped_in():
                row |= losses("ema_loss")
    if "valid" in sets:
        trainer.progress.valid_samples += len(sets["valid"].positions)
    return row
