"""The `Weights` that the built-in sources open, and reading any `Weights` into a model."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runner.checkpoint.finding import Checkpoint, repair
from runner.checkpoint.manifest import DamagedError
from runner.checkpoint.tensors import TensorSlice, part_of, read, weight_key
from runner.distributed.groups import Group
from runner.distributed.placement import Shard, placement_of, whole, within
from runner.errors import InputError
from runner.weights.source import Weights

log = logging.getLogger(__name__)


def read_shards(shards: Iterable[Shard], weights: Weights) -> None:
    """Read each element on one rank. `Model.broadcast_weights` then fills the other copies."""
    for shard in shards:
        if shard.counted and shard.value.numel():
            weights.read(shard.name, part_of(shard))


def read_whole(
    weights: Weights, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """The unsharded tensor `name`, in host memory."""
    values = torch.empty(shape, dtype=dtype, device="cpu")
    weights.read(name, TensorSlice.whole(values))
    return values


class InitialWeights(Weights):
    """The values that `get_model` gives a model with the `declared` tensors."""

    def __init__(self, declared: Mapping[str, Tensor], seed: int) -> None:
        self.declared, self.seed = declared, seed

    def holds(self, name: str) -> bool:
        tensor = self.declared[name]
        return placement_of(tensor).initial is not None or not tensor.is_meta

    def read(self, name: str, part: TensorSlice) -> None:
        if not self.holds(name):
            raise InputError(f"{name} has no initial values, and so must be among loaded weights")
        if (placement := placement_of(self.declared[name])).initial is not None:
            placement.initialize(part.values, part.box, self.seed, name, Group())
        else:  # the layer gave it its values
            part.fill_from(self.declared[name].detach())


class CheckpointWeights(Weights):
    """The weights of a checkpoint or, if `which` is "ema", their moving average."""

    checkpoint: Checkpoint

    def __init__(self, checkpoint: Checkpoint, which: str) -> None:
        self.checkpoint, self.which = checkpoint, which

    def read(self, name: str, part: TensorSlice) -> None:
        read(self.checkpoint, weight_key(self.checkpoint, name, self.which), part)

    def holds(self, name: str) -> bool:
        return weight_key(self.checkpoint, name, self.which) in self.checkpoint.manifest.tensors

    def finish(self) -> None:
        self.checkpoint.warn_of_damage()
        log.info("loaded the %s weights of %s", self.which, self.checkpoint.folder)


class ContinuedWeights(CheckpointWeights):
    """Those of a run that goes on training. One rank `repairs` a folder that it will save to."""

    def __init__(self, checkpoint: Checkpoint, repairs: bool) -> None:
        super().__init__(checkpoint, "model")
        self.repairs = repairs

    def finish(self) -> None:
        self.checkpoint.warn_of_damage()
        if self.repairs:
            repair(self.checkpoint)


class AveragedWeights(Weights):
    """Each element is summed in float64, in the members' order, so the layout changes no bit."""

    def __init__(self, members: Sequence[CheckpointWeights]) -> None:
        self.members, self.checkpoint = members, members[-1].checkpoint

    def read(self, name: str, part: TensorSlice) -> None:
        try:
            if part.values.is_floating_point():
                part.values.copy_(self._mean(name, part))
            else:  # such as a counter in a user's layer
                self.members[-1].read(name, part)
        except DamagedError as error:
            raise InputError(
                f"{error.folder} is damaged: {error}; leave it out of checkpoint.load"
            ) from error

    def holds(self, name: str) -> bool:
        return any(member.holds(name) for member in self.members)

    def finish(self) -> None:
        for member in self.members:
            member.checkpoint.warn_of_damage()
        folders = "".join(f"\n  {member.checkpoint.folder}" for member in self.members)
        log.info("loaded the average of the %s weights of:%s", self.members[0].which, folders)

    def _mean(self, name: str, part: TensorSlice) -> Tensor:
        """In fp32, so that a half-precision model equals one loaded from the exported average."""
        dtype = torch.promote_types(part.values.dtype, torch.float32)
        values = torch.empty(part.values.shape, dtype=dtype, device="cpu")
        total = torch.zeros_like(values, dtype=torch.float64)
        for member in self.members:
            member.read(name, replace(part, values=values))
            total += values
        return values.copy_(total.div_(len(self.members)))


class SafetensorsWeights(Weights):
    """Tensors under our own names, in the `files` of `path`. They are read by the slice."""

    def __init__(self, files: Iterable[Path], path: str) -> None:
        self.path, self.stored = path, dict[str, Any]()
        for file in files:
            try:
                opened: Any = safe_open(file, "pt")
            except (SafetensorError, OSError) as error:
                raise InputError(f"{file} can't be read ({error})") from error
            self.stored |= {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118

    def read(self, name: str, part: TensorSlice) -> None:
        if part.values.numel():
            index = within(part.box, whole(part.shape))
            part.values.copy_(self.stored[name][index or ...])

    def holds(self, name: str) -> bool:
        return name in self.stored

    def finish(self) -> None:
        log.info("loaded the weights of %s", self.path)
