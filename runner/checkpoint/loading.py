"""Loading a checkpoint into whatever part of the model this rank holds."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from torch import Tensor

from runner.checkpoint.finding import TRACKER, Checkpoint, latest_valid_checkpoint, set_aside
from runner.checkpoint.manifest import DIVERGED, DamagedError, Manifest
from runner.checkpoint.saving import point_tracker_at
from runner.checkpoint.tensors import TensorSlice, read_part
from runner.distributed.mesh import Group
from runner.distributed.placement import Shard
from runner.errors import DivergedError, InputError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Weights(Protocol):
    """A model's tensors, by Lockstep's names, of which any box can be read."""

    def read(self, name: str, part: TensorSlice) -> None:
        """Fill `part` of the tensor `name`."""


@dataclass(frozen=True)
class CheckpointWeights:
    checkpoint: Checkpoint
    which: str = "model"  # or "ema"

    def read(self, name: str, part: TensorSlice) -> None:
        read(self.checkpoint, weight_key(self.checkpoint, name, self.which), part)


def load_checkpoint(
    key: str, path: str, ranks: Group, load: Callable[[Checkpoint], None], *, repair: bool = False
) -> Checkpoint:
    """Call `load` on the newest checkpoint of `path` in which none of `ranks` finds damage.

    Tensors are checked as they are read, so `load` may be called again with an older checkpoint.
    It must not communicate, as it may stop early on some ranks.
    With `repair`, for the folder that the run is about to write to, damaged ones are set aside.
    """

    def together(folder: Path, step: Callable[[], T]) -> T:
        """Run `step` and return its result. If any rank finds damage, raise on all ranks."""
        damage = None
        try:
            result = step()
        except DamagedError as error:
            damage = error
        for name, found in ranks.all_gather_object((folder.name, damage)):
            if name != folder.name:
                raise InputError(f"{key}={path} changed while it was being opened; try again")
            if found is not None:
                raise found
        return result

    def check(folder: Path) -> Manifest:
        manifest = together(folder, lambda: Manifest.read(folder))
        if cause := manifest.state.get(DIVERGED):
            raise DivergedError(
                f"{folder} can't be used, as {cause}. Name an earlier checkpoint in "
                "checkpoint.load or checkpoint.branch; to train, also name a new run_dir"
            )
        together(folder, lambda: manifest.check_files(folder, ranks.rank, ranks.size))
        together(folder, lambda: load(Checkpoint(folder, manifest)))
        return manifest

    checkpoint, damaged = latest_valid_checkpoint(key, path, check)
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
            "%s names %s, but the newest intact checkpoint is %s, and the run resumes from that; "
            "checkpoint.branch starts from any other",
            tracker,
            named,
            checkpoint.folder.name,
        )


def part_of(shard: Shard, values: Tensor | None = None) -> TensorSlice:
    """The shard's weights, or other `values` that are laid out like them."""
    return TensorSlice(shard.value if values is None else values, shard.box, shard.placement.shape)


def weight_parts(shards: Iterable[Shard]) -> dict[str, TensorSlice]:
    """The weights that this rank saves, by checkpoint key. LoRA's frozen base is left out."""
    return {
        f"model/{s.name}": part_of(s) for s in shards if s.counted and not s.placement.frozen_base
    }


def read(checkpoint: Checkpoint, key: str, part: TensorSlice) -> None:
    if key not in checkpoint.manifest.tensors:
        raise InputError(f"{checkpoint.folder} has no {key}, so it belongs to another model")
    read_part(checkpoint.folder, key, checkpoint.manifest.tensors[key], part)


def read_shards(shards: Iterable[Shard], weights: Weights, *, base_too: bool = False) -> None:
    """Fill the counted shards and, only with `base_too`, those of LoRA's frozen base.

    `Model.broadcast_weights` then fills the other copies, so that each weight is read once.
    """
    for shard in shards:
        if shard.counted and shard.value.numel() and (base_too or not shard.placement.frozen_base):
            weights.read(shard.name, part_of(shard))


def load_weights(checkpoint: Checkpoint, shards: Iterable[Shard]) -> None:
    read_shards(shards, CheckpointWeights(checkpoint))


def weight_key(checkpoint: Checkpoint, name: str, weights: str) -> str:
    """The checkpoint key of weight `name`. One without an EMA falls back to `model/`."""
    key = f"{weights}/{name}"
    return key if key in checkpoint.manifest.tensors else f"model/{name}"
