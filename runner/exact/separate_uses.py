"""Giving each use of a parameter a gradient of its own.

Autograd would first sum a parameter's uses in floating point, and which uses a rank sees depends on
the layout: on the layers of its stage, on its slices, and on whose tokens reach its experts. So a
module is given a stand-in for each use, whose gradient goes straight to the integer accumulator:

    with substituted([(norm, "weight", separate_use(norm.weight))]):
        y = norm(x)
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from runner.distributed.placement import place, placement_of
from runner.exact.fixed_point import IntegerAccumulator

Held = tuple[nn.Module, str, Tensor]  # a module, and the name and value of one of its parameters


class Source(NamedTuple):
    """The part of a parameter whose values a tensor has."""

    parameter: Tensor
    part: tuple[slice, ...] = ()


def source_of(tensor: Tensor) -> Source:
    source: Source = vars(tensor).get("source") or Source(tensor)
    return source


def separate_use(tensor: Tensor) -> Tensor:
    """A parameter, or one of `pieces_of` it, with a gradient of its own."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    source = source_of(tensor)
    use = cast(Tensor, _SeparateUse.apply(source.parameter, tensor.detach(), source.part, 1))
    vars(use)["source"] = source
    place(use, placement_of(tensor))
    return use


def pieces_of(parameter: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    """Contiguous copies of `parameter.split(sizes, dim)`."""
    pieces, whole = [], source_of(parameter).parameter
    for part, stop in zip(parameter.split(list(sizes), dim), accumulate(sizes), strict=True):
        pieces.append(part.clone(memory_format=torch.contiguous_format))
        index = *[slice(None)] * dim, slice(stop - part.size(dim), stop)
        vars(pieces[-1])["source"] = Source(whole, index)
    return pieces


def broadcast_use(parameter: Tensor, shape: torch.Size, tp_size: int) -> Tensor:
    """`parameter` broadcast to `shape`, with its gradient summed in fixed point."""
    ranks = 1 if placement_of(parameter).split else tp_size
    return cast(Tensor, _SeparateUse.apply(parameter, parameter.detach().expand(shape), (), ranks))


def shared_parameters(layers: Iterable[nn.Module]) -> set[Tensor]:
    """Those that several of `layers` hold, apart from the ones that matmuls add to in place."""
    holders = Counter(parameter for layer in layers for parameter in layer.parameters())
    return {
        p for p, count in holders.items() if count > 1 and not placement_of(p).cast_to_compute_dtype
    }


def held_parameters(owners: Iterable[nn.Module]) -> list[Held]:
    """The parameters of `owners` and their submodules, or what is `substituted` for them."""
    return [
        (module, name, getattr(module, name))
        for owner in owners
        for module in owner.modules()
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


@contextlib.contextmanager
def substituted(substitutes: Sequence[Held]) -> Iterator[None]:
    """Inside, each module's attribute is its substitute rather than its parameter."""
    earlier = [vars(module).get(name) for module, name, _ in substitutes]
    for module, name, tensor in substitutes:
        vars(module)[name] = tensor  # an instance attribute hides the registered parameter
    try:
        yield
    finally:
        for (module, name, _), outer in zip(substitutes, earlier, strict=True):
            del vars(module)[name]
            if outer is not None:
                vars(module)[name] = outer


class _SeparateUse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parameter: Tensor, values: Tensor, index: tuple[slice, ...], ranks: int
    ) -> Tensor:
        """`values` are `parameter[index]`, or a broadcast of it."""
        ctx.parameter, ctx.index, ctx.ranks = parameter, index, ranks
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        whole = getattr(ctx.parameter, "main_grad", None)
        if not isinstance(whole, IntegerAccumulator):  # `task=plan` traces layers without buckets
            returned = grad.new_zeros(ctx.parameter.shape)
            returned[ctx.index] = grad.sum_to_size(returned[ctx.index].shape)
            return returned, None, None, None
        accumulator = IntegerAccumulator(whole.total[ctx.index], whole.format)
        if grad.shape == accumulator.total.shape:
            accumulator.add_(grad)
        else:
            accumulator.add_broadcast_(grad, ctx.ranks)
        return None, None, None, None
