"""A model's shards as the parts of a checkpoint: their keys, and reading them."""

from collections.abc import Iterable

from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import TensorSlice, read_part
from runner.distributed.placement import Shard
from runner.errors import InputError


def part_of(shard: Shard, values: Tensor | None = None) -> TensorSlice:
    """The shard's weights, or other `values` that are laid out like them."""
    return TensorSlice(shard.value if values is None else values, shard.box, shard.placement.shape)


def weight_parts(shards: Iterable[Shard]) -> dict[str, TensorSlice]:
    """The weights that this rank saves, by checkpoint key. A frozen base is left out."""
    return {
        f"model/{s.name}": part_of(s) for s in shards if s.counted and not s.placement.frozen_base
    }


def read(checkpoint: Checkpoint, key: str, part: TensorSlice) -> None:
    if key not in checkpoint.manifest.tensors:
        raise InputError(f"{checkpoint.folder} has no {key}, so it belongs to another model")
    read_part(checkpoint.folder, key, checkpoint.manifest.tensors[key], part)


def weight_key(checkpoint: Checkpoint, name: str, weights: str) -> str:
    """The checkpoint key of weight `name`. One without an EMA falls back to `model/`."""
    key = f"{weights}/{name}"
    return key if key in checkpoint.manifest.tensors else f"model/{name}"
