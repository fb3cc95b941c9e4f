"""Loading a checkpoint into whatever part of the model this rank holds."""

import logging
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from runner.checkpoint.finding import Checkpoint, newest_whole, set_aside
from runner.checkpoint.manifest import DamagedError, Manifest
from runner.checkpoint.names import TRACKER
from runner.checkpoint.saving import point_tracker_at
from runner.checkpoint.tensors import Part, read_part
from runner.config.errors import InputError
from runner.parallel.mesh import Group
from runner.parallel.placement import Shard

log = logging.getLogger(__name__)


def open_checkpoint(key: str, path: str, ranks: Group, *, repair: bool = False) -> Checkpoint:
    """The newest whole checkpoint of `path`, on which all `ranks` agree. They share the checking.

    With `repair`, for the folder that the run is about to write to, damaged ones are set aside.
    """

    def check(folder: Path) -> Manifest:
        found: Manifest | DamagedError
        try:
            found = Manifest.read(folder)
            found.check_files(folder, ranks.rank, ranks.size)
        except DamagedError as error:
            found = error
        verdict = (folder.name, found if isinstance(found, DamagedError) else None)
        for name, damage in (verdicts := ranks.gather_objects(verdict)):
            if name != verdicts[0][0]:
                raise InputError(f"{key}={path} changed while it was being opened; try again")
            if damage is not None:
                raise damage
        assert isinstance(found, Manifest)
        return found

    checkpoint, damaged = newest_whole(key, path, check)
    for folder, reason in damaged.items():
        log.warning("%s is damaged: %s. Falling back to %s", folder, reason, checkpoint.folder.name)
    if repair and ranks.rank == 0:
        for folder in damaged:
            set_aside(folder)
        _warn_if_tracker_disagrees(checkpoint)
        point_tracker_at(checkpoint.folder.parent, checkpoint.manifest.step)
    return checkpoint


def _warn_if_tracker_disagrees(checkpoint: Checkpoint) -> None:
    tracker = checkpoint.folder.parent / TRACKER
    named = tracker.read_text(errors="replace").strip() if tracker.exists() else "nothing"
    if named != str(checkpoint.manifest.step):
        log.warning(
            "%s names %s, but the newest whole checkpoint is %s, and the run goes on from that; "
            "checkpoint.branch starts from any other",
            *(tracker, named, checkpoint.folder.name),
        )


def part_of(shard: Shard, values: Tensor | None = None) -> Part:
    """The shard's weights, or other `values` that are laid out like them."""
    return Part(shard.value if values is None else values, shard.box, shard.placement.shape)


def weight_parts(shards: Iterable[Shard]) -> dict[str, Part]:
    """This rank's contribution to one copy of the model's weights."""
    return {f"model/{shard.name}": part_of(shard) for shard in shards if shard.counted}


def read(checkpoint: Checkpoint, key: str, part: Part) -> None:
    if key not in checkpoint.manifest.tensors:
        raise InputError(f"{checkpoint.folder} has no {key}, so it belongs to another model")
    read_part(checkpoint.folder, key, checkpoint.manifest.tensors[key], part)


def load_weights(checkpoint: Checkpoint, shards: Iterable[Shard], weights: str = "model") -> None:
    """Load the `model` or the `ema` weights. A frozen parameter is its own average."""
    for shard in shards:
        key = f"{weights}/{shard.name}"
        read(
            checkpoint,
            key if key in checkpoint.manifest.tensors else f"model/{shard.name}",
            part_of(shard),
        )
