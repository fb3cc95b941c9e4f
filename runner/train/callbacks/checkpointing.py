"""Deciding when to save a checkpoint."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from runner.checkpoint.manifest import DIVERGED, FAILED, Manifest
from runner.checkpoint.names import checkpoints_of
from runner.checkpoint.saving import Saver
from runner.checkpoint.tensors import Part
from runner.distributed.spans import span
from runner.pipeline.copies import check_weight_copies
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.callbacks.outcome import Outcome
from runner.train.callbacks.retention import expendable_checkpoints, is_milestone
from runner.train.loop import Callback, Run
from runner.train.state import scalars_of, tensors_of


class Checkpointing(Callback):
    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        before_commit: Callable[[], None],
        callback_parts: Callable[[Run], dict[str, Part]],
        outcome: Outcome,
    ) -> None:
        """`manifest` holds the fields that all checkpoints of this launch share."""
        self.callback_parts, self.outcome = callback_parts, outcome
        self.manifest, self.tokenizer, self.before_commit = manifest, tokenizer, before_commit

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        folder, self._saved_at = checkpoints_of(run.config.run_dir), time.monotonic()
        with Saver(folder, run.config.checkpoint, self.tokenizer, run.model.mesh) as self._saver:
            yield

    def rank_values(self) -> dict[str, float]:
        return {"minutes since saving": (time.monotonic() - self._saved_at) / 60}

    def on_step(self, run: Run) -> None:
        self._saver.raise_failure()
        config, trainer = run.config.checkpoint, run.trainer
        pinned = is_milestone(config, run.step) or _is_last_before_decay(run)
        minutes = max(run.gradients.by_rank["minutes since saving"])
        due = run.is_due(config.every) or minutes >= (config.every_minutes or math.inf)
        if (pinned or due or run.is_ending) and not run.has_diverged:
            with span("save", "save"):
                self._saver.wait()  # so that an error below doesn't cut off the previous save
                if not self.outcome.weights_diverged:
                    check_weight_copies(run.model)
                state = self.manifest.state | scalars_of(trainer)
                if self.outcome.failure is not None:
                    state[DIVERGED if self.outcome.weights_diverged else FAILED] = (
                        self.outcome.failure
                    )
                facts = {"step": run.step, "pinned": pinned, "state": state}
                self._saver.save(
                    tensors_of(trainer) | self.callback_parts(run),
                    self.manifest.model_copy(update=facts),
                    expendable=self._retention(run),
                    before_commit=self.before_commit,
                )
            self._saved_at = time.monotonic()

    def _retention(self, run: Run) -> Callable[[], list[Path]]:
        """What to prune after this save: nothing, unless the step was healthy."""
        if self.outcome.failure is not None or not run.gradients.finite:
            return lambda: []
        final_loss = self.outcome.final_loss if run.step == run.last_step else None
        return functools.partial(
            expendable_checkpoints,
            Path(run.config.run_dir),
            run.config.checkpoint,
            loss=run.gradients.loss if final_loss is None else final_loss,
            is_final=final_loss is not None,
        )


def _is_last_before_decay(run: Run) -> bool:
    """From this step's checkpoint, a warm-up-stable-decay run can continue to any other length."""
    progress, decays_at = run.trainer.progress, run.trainer.lr_schedule.decays_at
    following = run.trainer.timeline.after(progress, 1)
    return run.config.schedule.name == "wsd" and decays_at(following) and not decays_at(progress)
