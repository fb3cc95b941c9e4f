"""The mean of several checkpoints' weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from runner.checkpoint.loading import CheckpointWeights
from runner.checkpoint.manifest import DamagedError
from runner.checkpoint.tensors import TensorSlice
from runner.errors import InputError


@dataclass(frozen=True)
class AveragedWeights:
    """Each element is summed in float64, in the members' order, so the layout changes no bit."""

    members: Sequence[CheckpointWeights]

    def read(self, name: str, part: TensorSlice) -> None:
        if not part.values.is_floating_point():  # such as a counter in a user's layer
            _read(self.members[-1], name, part)
            return
        dtype = torch.promote_types(part.values.dtype, torch.float32)
        values = torch.empty(part.values.shape, dtype=dtype, device="cpu")
        total = torch.zeros_like(values, dtype=torch.float64)
        for member in self.members:
            _read(member, name, replace(part, values=values))
            total += values
        # Through fp32, so that a half-precision model equals one loaded from the exported average.
        part.values.copy_(values.copy_(total.div_(len(self.members))))


def _read(member: CheckpointWeights, name: str, part: TensorSlice) -> None:
    try:
        member.read(name, part)
    except DamagedError as error:
        raise InputError(
            f"{member.checkpoint.folder} is damaged: {error}; leave it out of checkpoint.load"
        ) from error
