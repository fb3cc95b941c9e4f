"""A fingerprint of weights that a run needs but doesn't save, taken as its ranks read them.

It is the same on any layout and in any precision, if the ranks together read each element once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from runner.checkpoint.manifest import DamagedError
from runner.checkpoint.tensors import TensorSlice
from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.distributed.initial import key_of
from runner.weights.source import Weights, WeightSource


@dataclass(frozen=True)
class Fingerprinted(WeightSource):
    source: WeightSource

    def open(self, config: Config, ranks: Group) -> "FingerprintedWeights":
        return FingerprintedWeights(self.source.open(config, ranks), ranks)

    def without(self, damage: DamagedError) -> Self:
        return replace(self, source=self.source.without(damage))


class FingerprintedWeights(Weights):
    fingerprint: str  # after `finish`

    def __init__(self, stored: Weights, ranks: Group) -> None:
        self.stored, self.ranks, self.checksums = stored, ranks, dict[str, int]()

    def read(self, name: str, part: TensorSlice) -> None:
        self.checksums[name] = read_with_checksum(self.stored, name, part)

    def finish(self) -> None:
        self.stored.finish()
        self.fingerprint = fingerprint_of(self.checksums, self.ranks)


def read_with_checksum(weights: Weights, name: str, part: TensorSlice) -> int:
    """The tensor passes through fp32 host memory, where its checksum is taken."""
    values, unrounded = part.values, part
    if values.itemsize == 2 or not values.is_cpu:
        dtype = torch.float32 if values.itemsize == 2 else values.dtype
        unrounded = replace(part, values=torch.empty(values.shape, dtype=dtype))
    weights.read(name, unrounded)
    values.copy_(unrounded.values)
    return _checksum(name, unrounded)


def fingerprint_of(checksums: Mapping[str, int], ranks: Group) -> str:
    """From those of what each of `ranks` has read. They all call it."""
    return f"{sum(ranks.all_gather_object(sum(checksums.values()))) % 2**64:016x}"


def _checksum(name: str, part: TensorSlice) -> int:
    """`part`'s term of the fingerprint, a sum that any layout can compute in parts.

    It is the sum, modulo 2^64, of each element's fp32 bits times an odd number that depends on the
    tensor's name and the element's index. So a change to any one element changes it.
    """
    total = np.atleast_1d(part.values.float().numpy().view(np.uint32))
    for dim, indices in reversed(list(enumerate(part.box or (range(1),)))):
        odd = np.random.PCG64(key_of(name, dim)).random_raw(indices.stop)[indices.start :] | 1
        total = np.einsum("...i,i", total, odd)  # which, unlike matmul, makes no 64-bit copy
    return int(total)
