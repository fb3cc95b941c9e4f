"""Deciding when to save a checkpoint, and which ones to keep."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from runner.checkpoint.manifest import Manifest
from runner.checkpoint.names import checkpoints_of
from runner.checkpoint.saving import Saver, is_milestone
from runner.checkpoint.tensors import Part
from runner.data.tokenizers.tokenizer import Tokenizer
from runner.parallel.spans import span
from runner.training.loop import Callback, Run
from runner.training.state import scalars_of, tensors_of


class Checkpointing(Callback):
    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        before_commit: Callable[[], None],
        callback_parts: Callable[[Run], dict[str, Part]],
    ) -> None:
        """`manifest` holds the fields that all checkpoints of this launch share."""
        self.callback_parts = callback_parts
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
                state = self.manifest.state | scalars_of(trainer)
                facts = {"step": run.step, "pinned": pinned, "state": state}
                self._saver.save(
                    tensors_of(trainer) | self.callback_parts(run),
                    self.manifest.model_copy(update=facts),
                    keep=_checkpoints_to_keep(run),
                    before_commit=self.before_commit,
                )
            self._saved_at = time.monotonic()


def _checkpoints_to_keep(run: Run) -> int | None:
    """None after a skipped step, so that diverged weights can't push out the last good ones.

    Only the next step shows whether the newest weights have diverged, so two stay until the end.
    """
    if (keep := run.config.checkpoint.keep) is None or not run.gradients.finite:
        return None
    return keep if run.step == run.last_step else max(keep, 2)


def _is_last_before_decay(run: Run) -> bool:
    """From this step's checkpoint, a warm-up-stable-decay run can continue to any other length."""
    progress, decays_at = run.trainer.progress, run.trainer.lr_schedule.decays_at
    following = run.trainer.timeline.after(progress, 1)
    return run.config.schedule.name == "wsd" and decays_at(following) and not decays_at(progress)
