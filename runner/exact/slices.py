"""A tensor-parallel region in a fixed number of slices, of which each tp rank computes its share.

A kernel then sees the same shapes at any tp size, and the slices are summed in one fixed order.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.distributed.mesh import Mesh

ALIGNMENT_BYTES = {"cpu": 64, "cuda": 256, "meta": 1}  # BLAS libraries choose kernels by these


def own_slices(size: int, mesh: Mesh) -> list[range]:
    """This rank's slices of `size` features. Together they are its usual share."""
    bounds = [size * index // mesh.tp_slices for index in range(mesh.tp_slices + 1)]
    return [range(bounds[index], bounds[index + 1]) for index in mesh.tp.share(mesh.tp_slices)]


def standalone(*pieces: Tensor, dim: int = 0) -> Tensor:
    """`pieces` joined, contiguous and aligned like a new tensor, wherever they were cut from."""
    if len(pieces) > 1:
        return torch.cat(pieces, dim)
    (x,) = pieces
    if x.is_contiguous() and x.data_ptr() % ALIGNMENT_BYTES[x.device.type] == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_standalone_gradient(x: Tensor) -> Tensor:
    """`x`, whose gradient will have the same strides and alignment on every layout."""
    return cast(Tensor, _StandaloneGradient.apply(x))


def sum_slices(partials: Iterable[Tensor], mesh: Mesh) -> Tensor:
    """All-reduce the `partials` of this rank's slices in fp32, as one binary tree over all slices.

    It overwrites them. The traffic is that of a ring all-reduce in fp32.
    """
    tp, count = mesh.tp, mesh.tp_slices // mesh.tp.size
    if mesh.tp_slices == 1:
        return next(iter(partials))
    leaves, subtree = (partial.float() for partial in partials), count & -count
    sums = [_sum_subtree(leaves, subtree) for _ in range(count // subtree)]
    if tp.size == 1:
        return _sum_tree(sums)
    if tp.size == 2 and len(sums) == 1:  # two numbers have only one sum
        return tp.all_reduce_(sums[0].contiguous())
    # Each rank sums one chunk of the elements, as in a reduce-scatter.
    elements, each = sums[0].numel(), [len(sums)] * tp.size
    chunks = F.pad(torch.stack(sums).flatten(1), (0, -elements % tp.size))
    outgoing = chunks.unflatten(1, (tp.size, -1)).transpose(0, 1).flatten(0, 1)
    total = tp.all_gather_stacked(_sum_tree(tp.all_to_all(outgoing, each, each).unbind()))
    return total.flatten()[:elements].view(sums[0].shape)


def _sum_subtree(leaves: Iterator[Tensor], count: int) -> Tensor:
    """`_sum_tree` of the next `count` leaves, a power of two, holding few of them at a time."""
    if count == 1:
        return next(leaves)
    return _sum_subtree(leaves, count // 2).add_(_sum_subtree(leaves, count // 2))


def _sum_tree(terms: Sequence[Tensor]) -> Tensor:
    """Add neighbours in pairs until one term is left."""
    while len(terms) > 1:
        pairs = itertools.zip_longest(terms[::2], terms[1::2])
        terms = [left if right is None else left + right for left, right in pairs]
    return terms[0]


class _StandaloneGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return standalone(grad)
