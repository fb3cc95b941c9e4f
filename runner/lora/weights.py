"""Adding each adapter's product to its weight, as the weight is read.

A fingerprint of weights that ranks compute in parts, whatever their layout.

It is the sum, modulo 2^64, of each element's fp32 bits times an odd number that depends on the
tensor's name and the element's index. So a change to any one element changes it.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from runner.checkpoint.loading import Weights
from runner.checkpoint.tensors import TensorSlice
from runner.distributed.initial import key_of
from runner.distributed.mesh import Group
from runner.distributed.placement import whole, within
from runner.errors import InputError
from runner.lora.layers import TokenRows, is_adapted
from runner.nn.layers import TokenTable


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


class MergedWeights:
    """`trained` has the whole adapters of `layers`, and any buffers that replace the base's."""

    def __init__(
        self, base: Weights, layers: Mapping[str, nn.Module], trained: Mapping[str, Tensor]
    ) -> None:
        self.base, self.trained = base, trained
        paths: dict[Tensor, list[str]] = defaultdict(list)  # the first is the tensor's name
        for name, layer in layers.items():
            for path, tensor in layer.named_parameters(name, remove_duplicate=False):
                paths[tensor].append(path)
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        self.rows: dict[str, tuple[Tensor, Tensor]] = {}  # token ids, and what their rows gain
        for module in nn.ModuleList(layers.values()).modules():
            if isinstance(module, TokenTable) and isinstance(module.row_offsets, TokenRows):
                offsets = trained[paths[module.get_parameter("lora_tokens")][0]]
                self.rows[paths[module.weight][0]] = (
                    torch.tensor(module.row_offsets.tokens),
                    offsets,
                )
            if is_adapted(module):
                name, *others = paths[module.weight]
                if others:
                    raise InputError(
                        f"{name} and {others[0]} are one weight, so an adapter on one of them "
                        "can't be merged"
                    )
                a, b = (trained[paths[factor][0]] for factor in (module.lora_A, module.lora_B))
                self.factors[name] = a, b * module.operator.scale

    def read(self, name: str, part: TensorSlice) -> None:
        index = within(part.box, whole(part.shape))
        if name in self.trained:
            part.values.copy_(self.trained[name][index])
            return
        self.base.read(name, part)
        if name in self.factors:
            (a, b), (rows, columns) = self.factors[name], index
            part.values.add_((b[rows] @ a[:, columns]).to(part.values.device))
        if name in self.rows:
            (ids, offsets), (rows, columns) = self.rows[name], index
            own = (ids >= rows.start) & (ids < rows.stop)
            part.values[ids[own] - rows.start] += offsets[own, columns].to(part.values.device)
