"""Deciding which checkpoints may be deleted."""

import logging
import math
from pathlib import Path, PurePosixPath

from runner.checkpoint import names
from runner.checkpoint.manifest import MANIFEST, DamagedError, Manifest
from runner.config.checkpoint import CheckpointConfig
from runner.tracking.metrics import METRICS
from runner.tracking.rows import row_at
from runner.train.divergence import has_blown_up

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
    checkpoints = names.checkpoints_of(run_dir)
    steps = names.saved_steps(checkpoints)
    before_blow_up = _best_before_blow_up(run_dir, steps, loss)
    folders = []
    for step in steps[config.keep if is_final else max(config.keep, 2) :]:
        folder = names.get_checkpoint_name(checkpoints, step)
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
