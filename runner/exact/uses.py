"""Adding each use of a parameter to its accumulator apart from the other uses.

Autograd would first sum them in floating point, and which uses it sees depends on the layout.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from runner.distributed.placement import place, placement_of
from runner.exact.fixed_point import Accumulator

Held = tuple[nn.Module, str, Tensor]  # a module, and the name and value of one of its parameters


def separate_use(parameter: Tensor) -> Tensor:
    """`parameter`, with a gradient of its own."""
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return parameter
    original = vars(parameter).get("original", parameter)
    use = cast(Tensor, _SeparateUse.apply(original, original.shape, 1))
    vars(use)["original"] = original
    place(use, placement_of(original))
    return use


def broadcast_use(parameter: Tensor, shape: torch.Size, tp_size: int) -> Tensor:
    """`parameter` broadcast to `shape`, with its gradient summed in fixed point."""
    ranks = 1 if placement_of(parameter).split else tp_size
    return cast(Tensor, _SeparateUse.apply(parameter, shape, ranks))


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
    def forward(ctx: Any, parameter: Tensor, shape: torch.Size, ranks: int) -> Tensor:
        ctx.parameter, ctx.ranks = parameter, ranks
        return parameter.detach().expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        accumulator, shape = getattr(ctx.parameter, "main_grad", None), ctx.parameter.shape
        if not isinstance(accumulator, Accumulator):  # `task=plan` traces layers without buckets
            return grad.sum_to_size(shape), None, None
        if grad.shape == shape:
            accumulator.add_(grad)
        else:
            accumulator.add_broadcast_(grad, ctx.ranks)
        return None, None, None
