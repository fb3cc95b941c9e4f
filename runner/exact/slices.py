"""Running a tensor-parallel region one slice at a time, and summing over the slices.

With 4 slices and 8 heads, a kernel always sees [batch, 2, sequence, head]: four times on a single
rank, or twice on each of two. Partial results are summed as ((s0 + s1) + (s2 + s3)) either way.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.distributed.initial import key_of
from runner.distributed.numerics import Numerics
from runner.distributed.placement import placement_of
from runner.exact.fixed_point import held_parameters, separate_use, substituted
from runner.exact.guard import HEADS, is_split
from runner.kernels.attention import generator_of
from runner.kernels.reproducible import with_standalone_gradient
from runner.nn.batch import Batch


def run_slices(
    function: Callable[..., Tensor],
    numerics: Numerics,
    args: Sequence[Any],
    owners: Sequence[nn.Module],
) -> list[Tensor]:
    """The result of each of this rank's slices, which has an RNG stream of its own."""
    indices, results = numerics.mesh.tp.share(numerics.slices), []
    arguments = [_cut(value, numerics) for value in args]
    held = [
        (module, name, _cut_parameter(p, numerics)) for module, name, p in held_parameters(owners)
    ]
    generator = generator_of(numerics.mesh.device)
    seed = generator.initial_seed()
    for own, index in enumerate(indices):
        generator.manual_seed(key_of(seed, index))
        with substituted([(module, name, parts[own]) for module, name, parts in held]):
            result = function(*(parts[own] for parts in arguments))
        results.append(with_standalone_gradient(result))
    generator.manual_seed(key_of(seed))
    return results


def sum_results(results: Sequence[Tensor], numerics: Numerics) -> Tensor:
    """`sum_slices` with autograd: what `reduce_from_tp_region` is for ranks."""
    return cast(Tensor, _Sum.apply(numerics, *results))


def sum_slices(partials: Iterable[Tensor], numerics: Numerics) -> Tensor:
    """All-reduce the `partials` of this rank's slices in fp32, as one binary tree over all slices.

    It overwrites them. The traffic is that of a ring all-reduce in fp32.
    """
    tp, count = numerics.mesh.tp, numerics.slices // numerics.mesh.tp.size
    if numerics.slices == 1:
        return next(iter(partials))
    leaves, subtree = (partial.float() for partial in partials), count & -count
    sums = [_sum_subtree(leaves, subtree) for _ in range(count // subtree)]
    if tp.size == 1:
        return _sum_tree(sums)
    # Adding two floats is commutative, so a plain all-reduce has only one result.
    if tp.size == 2 and len(sums) == 1:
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


def _cut(value: Any, numerics: Numerics) -> Sequence[Any]:
    """An argument for each of this rank's slices."""
    count = numerics.slices // numerics.mesh.tp.size
    if isinstance(value, Batch):
        batches = [
            value.with_fields(mask=mask) for mask in _cut(value.fields.get("mask"), numerics)
        ]
        for batch in batches[1:]:
            batch.records = []  # a rank records its statistics once
        return batches
    if not isinstance(value, Tensor):
        return [value] * count
    if is_split(value) or (value.dim() == 4 and value.size(HEADS) > 1):
        return [_copy(part) for part in value.chunk(count, HEADS)]
    return _Replicate.apply(value, numerics, count) if value.requires_grad else [value] * count


def _cut_parameter(parameter: Tensor, numerics: Numerics) -> list[Tensor]:
    placement = placement_of(parameter)
    if placement.split_dim is None:
        return [separate_use(parameter) for _ in numerics.mesh.tp.share(numerics.slices)]
    widths = [len(part) for part in numerics.own_slices(placement.shape[placement.split_dim])]
    return [_copy(part) for part in parameter.split(widths, placement.split_dim)]


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Replicate(torch.autograd.Function):
    """`copy_to_tp_region` for slices: a copy for each, whose gradients are summed over all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, numerics: Numerics, count: int) -> tuple[Tensor, ...]:
        ctx.numerics = numerics
        return tuple(x.detach() for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return sum_slices(map(_copy, grads), ctx.numerics), None, None


class _Sum(torch.autograd.Function):
    """`reduce_from_tp_region` for slices."""

    @staticmethod
    def forward(ctx: Any, numerics: Numerics, *partials: Tensor) -> Tensor:
        ctx.count = len(partials)
        return sum_slices(map(_copy, partials), numerics).to(partials[0].dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[grad] * ctx.count
