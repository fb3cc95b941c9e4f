"""When to save a checkpoint, and which older ones to delete.

A step is saved if `checkpoint.every` or `every_minutes` is due, if it is pinned, or if the loop
ends with it. The clock is that of the rank that is furthest on, so all ranks agree. A save is:

    1. wait for the previous one, which may still be running in the background
    2. check that the copies of each weight are equal, as only one is saved
    3. take a `Snapshot` of every `Stateful`, and hand it to the `Saver`
    4. (in the saver) write, flush `metrics.jsonl`, and commit by renaming the folder
    5. (in the saver, on rank 0) delete what `expendable_checkpoints` lists

With checkpoint.every=100, keep=2 and keep_every=300, a run at step 500 has 300, 400 and 500.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from runner.checkpoint import finding
from runner.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from runner.checkpoint.saving import Saver
from runner.config.checkpoint import CheckpointConfig
from runner.distributed.spans import span
from runner.pipeline.model import check_weight_copies
from runner.tokenizers.tokenizer import Tokenizer
from runner.tracking.metrics import METRICS, row_at
from runner.train.callbacks.outcome import Outcome
from runner.train.divergence import has_blown_up
from runner.train.loop import Callback, Order, Run
from runner.train.state import Snapshot, Stateful

log = logging.getLogger(__name__)


class Checkpointing(Callback):
    """`manifest` holds what all checkpoints of this launch share."""

    order = Order.SAVE

    def __init__(
        self,
        states: Sequence[Stateful],
        manifest: Manifest,
        tokenizer: Tokenizer,
        outcome: Outcome,
        before_commit: Callable[[], None],
    ) -> None:
        self.states, self.manifest, self.tokenizer = states, manifest, tokenizer
        self.outcome, self.before_commit = outcome, before_commit

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        folder, self._saved_at = finding.checkpoints_of(run.config.run_dir), time.monotonic()
        with Saver(folder, run.config.checkpoint, self.tokenizer, run.model.mesh) as self._saver:
            yield

    def rank_values(self) -> dict[str, float]:
        return {"minutes since saving": (time.monotonic() - self._saved_at) / 60}

    def on_step(self, run: Run) -> None:
        self._saver.raise_failure()
        config = run.config.checkpoint
        pinned = _is_milestone(config, run.step) or _is_last_before_decay(run)
        minutes = max(run.stats.by_rank["minutes since saving"])
        due = run.is_due(config.every) or minutes >= (config.every_minutes or math.inf)
        if (pinned or due or run.is_ending) and not run.has_diverged:
            with span("save", "save"):
                self._save(run, pinned)
            self._saved_at = time.monotonic()

    def _save(self, run: Run, pinned: bool) -> None:
        self._saver.wait()  # so that an error below doesn't cut off the previous save
        if not self.outcome.weights_diverged:
            check_weight_copies(run.model)
        snapshot = Snapshot.of(self.states, run.trainer.progress)
        facts = {"step": run.step, "pinned": pinned, "state": self.manifest.state | snapshot.values}
        self._saver.save(
            snapshot.tensors,
            self.manifest.model_copy(update=facts),
            expendable=self._retention(run),
            before_commit=self.before_commit,
        )

    def _retention(self, run: Run) -> Callable[[], list[Path]]:
        """What to prune after this save: nothing, unless the step was healthy."""
        if self.outcome.failure is not None or not run.stats.finite:
            return lambda: []
        final_loss = self.outcome.final_loss if run.step == run.last_step else None
        return functools.partial(
            expendable_checkpoints,
            Path(run.config.run_dir),
            run.config.checkpoint,
            loss=run.stats.loss if final_loss is None else final_loss,
            is_final=final_loss is not None,
        )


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
        if _is_milestone(config, step) or _is_protected(folder):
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
        "train.tokens": progress["nominal_tokens"],
    }
    return any(count >= (manifest.config.get(key) or math.inf) for key, count in reached.items())


def _has_users_files(folder: Path, manifest: Manifest) -> bool:
    """Such as an export or an evaluation's results that were written into the checkpoint."""
    own = {MANIFEST, *(PurePosixPath(file).parts[0] for file in manifest.files)}
    return any(not path.name.startswith(".") and path.name not in own for path in folder.iterdir())


def _is_milestone(config: CheckpointConfig, step: int) -> bool:
    return config.keep_every is not None and step % config.keep_every == 0


def _is_last_before_decay(run: Run) -> bool:
    """From this step's checkpoint, a warm-up-stable-decay run can continue to any other length."""
    schedule, progress = run.trainer.lr_schedule, run.trainer.progress
    return run.config.schedule.name == "wsd" and schedule.starts_to_decay_after(progress)
