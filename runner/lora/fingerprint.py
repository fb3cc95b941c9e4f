"""A fingerprint of weights that ranks compute in parts, whatever their layout.

It is the sum, modulo 2^64, of each element's fp32 bits times an odd number that depends on the
tensor's name and the element's index. So a change to any one element changes it.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from runner.checkpoint.loading import Weights
from runner.checkpoint.tensors import TensorSlice
from runner.distributed.initial import key_of
from runner.distributed.mesh import Group


@dataclass(frozen=True)
class FingerprintedWeights:
    """Reads the tensors in `names` through fp32 host memory, and notes each part's checksum."""

    weights: Weights
    names: Container[str]
    checksums: dict[str, int]

    def read(self, name: str, part: TensorSlice) -> None:
        if name not in self.names:
            self.weights.read(name, part)
            return
        values, unrounded = part.values, part
        if values.itemsize == 2 or not values.is_cpu:
            dtype = torch.float32 if values.itemsize == 2 else values.dtype
            unrounded = replace(part, values=torch.empty(values.shape, dtype=dtype))
        self.weights.read(name, unrounded)
        self.checksums[name] = checksum_of(name, unrounded)
        values.copy_(unrounded.values)


def checksum_of(name: str, part: TensorSlice) -> int:
    """The term of the sum that `part` of the tensor `name` contributes."""
    total = np.atleast_1d(part.values.float().numpy().view(np.uint32))
    for dim, indices in reversed(list(enumerate(part.box or (range(1),)))):
        odd = np.random.PCG64(key_of(name, dim)).random_raw(indices.stop)[indices.start :] | 1
        total = np.einsum("...i,i", total, odd)  # which, unlike matmul, makes no 64-bit copy
    return int(total)


def fingerprint_of(checksums: Iterable[int], ranks: Group) -> str:
    """From each rank's `checksums`, which together cover each element once."""
    return f"{sum(ranks.all_gather_object(sum(checksums))) % 2**64:016x}"
