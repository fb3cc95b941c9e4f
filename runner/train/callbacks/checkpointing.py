"""Deciding when to save a checkpoint.

Deciding which checkpoints may be deleted.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from runner.checkpoint import finding
from runner.checkpoint.finding import checkpoints_of
from runner.checkpoint.manifest import DIVERGED, FAILED, MANIFEST, DamagedError, Manifest
from runner.checkpoint.saving import Saver
from runner.checkpoint.tensors import TensorSlice
from runner.config.checkpoint import CheckpointConfig
from runner.distributed.spans import span
from runner.pipeline.model import check_weight_copies
from runner.tokenizers.tokenizer import Tokenizer
from runner.tracking.metrics import METRICS, row_at
from runner.train.callbacks.outcome import Outcome
from runner.train.divergence import has_blown_up
from runner.train.loop import Callback, Run
from runner.train.state import scalars_of, tensors_of

log = logging.getLogger(__name__)


def is_milestone(config: CheckpointConfig, step: int) -> bool:
    return config.keep_every is not None and step % config.keep_every == 0


def expendable_checkpoints(
    run_dir: Path, config: CheckpointConfig, *, loss: float, is_final: bool
) -> list[Path]:
    """Those beyond `checkpoint.keep` that nobody should miss, given the run's present `loss`.

    Only the next step shows whether the newest weights have diverged, so unless they are the
    run's final ones, which have been tried, the checkpoint before them stays too.
    """
    if config.keep is None:
        return []
    checkpoints = finding.checkpoints_of(run_dir)
    steps = finding.saved_steps(checkpoints)
    before_blow_up = _best_before_blow_up(run_dir, steps, loss)
    folders = []
    for step in steps[config.keep if is_final else max(config.keep, 2) :]:
        folder = finding.get_checkpoint_name(checkpoints, step)
        if is_milestone(config, step) or _is_protected(folder):
            continue
        if step == before_blow_up:
            log.info("%s is kept, as the loss has since risen to %.4g", folder, loss)
        else:
            folders.append(folder)
    return folders


def _best_before_blow_up(run_dir: Path, steps: list[int], loss: float) -> int | None:
    """The checkpoint with the lowest loss, if the run has diverged from it to a finite `loss`."""
    with (run_dir / METRICS).open("rb") as metrics:
        rows = {step: row_at(metrics, step + 1) or {} for step in steps}  # which used its weights
    losses = [(row.get("train/loss", math.nan), step) for step, row in rows.items()]
    lowest, step = min((pair for pair in losses if math.isfinite(pair[0])), default=(loss, None))
    return step if has_blown_up(loss, lowest) else None


def _is_protected(folder: Path) -> bool:
    try:
        manifest = Manifest.read(folder)
    except DamagedError:
        return True  # for the user to inspect
    return manifest.pinned or _ended_its_run(manifest) or _has_users_files(folder, manifest)


def _ended_its_run(manifest: Manifest) -> bool:
    """Whether the run was finished here, with its learning rate decayed, and then extended."""
    progress = manifest.state["progress"]
    reached = {
        "train.steps": manifest.step,
        "train.samples": progress["samples"],
        "train.tokens": progress.get("nominal_tokens", 0),
    }
    return any(count >= (manifest.config.get(key) or math.inf) for key, count in reached.items())


def _has_users_files(folder: Path, manifest: Manifest) -> bool:
    """Such as an export or an evaluation's results that were written into the checkpoint."""
    own = {MANIFEST, *(PurePosixPath(file).parts[0] for file in manifest.files)}
    return any(not path.name.startswith(".") and path.name not in own for path in folder.iterdir())


class Checkpointing(Callback):
    def __init__(
        self,
        manifest: Manifest,
        tokenizer: Tokenizer,
        before_commit: Callable[[], None],
        callback_parts: Callable[[Run], dict[str, TensorSlice]],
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
