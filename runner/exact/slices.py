"""Computing a tensor-parallel region one slice at a time, and summing over the slices.

With 4 slices and 8 heads, a kernel always sees [batch, 2, sequence, head]: four times on a single
rank, or twice on each of two. Partial results are summed as ((s0 + s1) + (s2 + s3)) either way.

A linear layer's `split.widths` has this rank's slices of one stacked matrix after another. For Q, K
and V that is [q0, q1, k0, k1, v0, v1], and slice 0 is one matmul with the rows of q0, k0 and v0.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.distributed.initial import key_of
from runner.distributed.numerics import LinearSplit, Numerics
from runner.distributed.placement import placement_of
from runner.exact.fixed_point import IntegerAccumulator
from runner.exact.guard import HEADS, is_split
from runner.exact.separate_uses import (
    held_parameters,
    pieces_of,
    separate_use,
    substituted,
)
from runner.kernels import cpu
from runner.kernels.attention import generator_of
from runner.kernels.matmul import MainGrad, matmul, stacked_view, weight_gradient
from runner.kernels.reproducible import standalone, standalone_parts, with_standalone_gradient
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


def linear_forward(
    x: Tensor,
    bias: Tensor | None,
    matrices: Sequence[Tensor],
    split: LinearSplit,
    numerics: Numerics,
) -> Tensor:
    row, widths = split
    if row:
        pairs = zip(standalone_parts(x, widths), standalone_parts(matrices[0], widths), strict=True)
        partials = (matmul(part, w.T, _moved(bias)) for part, w in pairs)
        return sum_slices(partials, numerics).to(x.dtype)
    x, cut = standalone(x), _Columns(widths, len(matrices))
    biases = [None] * cut.slices if bias is None else cut.joined(bias, 0)
    operands = zip(cut.matrices(matrices), biases, strict=True)
    return cut.stacked([matmul(x, w.T, b) for w, b in operands])


def linear_backward(
    grad: Tensor,
    x: Tensor | None,
    matrices: Sequence[Tensor],
    main_grads: Sequence[MainGrad | None],
    split: LinearSplit,
    numerics: Numerics,
) -> Tensor:
    """Return the input's gradient, and add the weights' to `main_grads`."""
    row, widths = split
    if row:
        grad = standalone(grad)
        if x is not None and main_grads[0] is not None:
            shared = _shared(grad, numerics)
            pieces = [weight_gradient(shared, part) for part in standalone_parts(x, widths)]
            _add_joined_(main_grads[0], pieces, 1)
        return standalone(*(matmul(grad, w) for w in standalone_parts(matrices[0], widths)), dim=-1)
    cut = _Columns(widths, len(matrices))
    parts = list(cut.joined(grad, -1))
    if x is not None:
        shared = _shared(standalone(x), numerics)
        by_layer = cut.by_layer([weight_gradient(part, shared) for part in parts], 0)
        for into, pieces in zip(main_grads, by_layer, strict=True):
            if into is not None:
                _add_joined_(into, pieces, 0)
    return sum_slices(map(matmul, parts, cut.matrices(matrices)), numerics).to(grad.dtype)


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
    leaves, subtree = iter(partials), count & -count
    sum_subtree = _sum_subtree
    if subtree > 1 and (fused := numerics.fused(_sum_tree)) is not _sum_tree:
        sum_subtree = functools.partial(_sum_subtree_at_once, fused)
    sums = [sum_subtree(leaves, subtree) for _ in range(count // subtree)]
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
        return next(leaves).float()
    return _sum_subtree(leaves, count // 2).add_(_sum_subtree(leaves, count // 2))


def _sum_subtree_at_once(
    sum_tree: Callable[[list[Tensor]], Tensor], leaves: Iterator[Tensor], count: int
) -> Tensor:
    """The same with a fused kernel, which holds all the leaves and reads each of them once."""
    terms = list(itertools.islice(leaves, count))
    return sum_tree([term.flatten().detach() for term in terms]).view(terms[0].shape)


def _sum_tree(terms: Sequence[Tensor]) -> Tensor:
    """In fp32, add neighbours in pairs until one term is left."""
    terms = [term.float() for term in terms]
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
    return pieces_of(parameter, widths, placement.split_dim)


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


def _add_joined_(total: MainGrad, pieces: Sequence[Tensor], dim: int) -> None:
    if isinstance(total, IntegerAccumulator):
        total.add_joined_(pieces, dim)
    else:  # a gradient that goes back through autograd
        total.add_(torch.cat(list(pieces), dim))


def _shared(operand: Tensor, numerics: Numerics) -> Tensor:
    """The side of the weight's gradient that all slices have in common."""
    return operand if numerics.slices == 1 else cpu.shared_operand(operand)


def _moved(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else standalone(bias)


class _Columns:
    """Regroups the output features of stacked layers, so that each slice needs one matmul."""

    def __init__(self, widths: Sequence[int], layers: int) -> None:
        self.widths, self.slices = list(widths), len(widths) // layers

    def matrices(self, layers: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each slice's rows of all `layers`."""
        whole = stacked_view(layers)
        return self.joined(torch.cat(list(layers)) if whole is None else whole, 0)

    def joined(self, stacked: Tensor, dim: int) -> Iterator[Tensor]:
        """Each slice's features of `stacked`, which has all of one layer's before the next's."""
        if self.slices == 1:
            return iter([standalone(stacked)])
        if dim == -1 and self.slices == len(self.widths):
            return iter(standalone_parts(stacked, self.widths))
        pieces = stacked.split(self.widths, dim)
        return (standalone(*pieces[i :: self.slices], dim=dim) for i in range(self.slices))

    def by_layer(self, results: Sequence[Tensor], dim: int) -> list[list[Tensor]]:
        """For each layer, its features in the result of each slice."""
        pieces = (y.split(self.widths[i :: self.slices], dim) for i, y in enumerate(results))
        return [list(own) for own in zip(*pieces, strict=True)]

    def stacked(self, results: Sequence[Tensor]) -> Tensor:
        """The reverse of `joined`, along the last dimension."""
        if self.slices == 1:
            return results[0]
        return torch.cat([piece for own in self.by_layer(results, -1) for piece in own], -1)
