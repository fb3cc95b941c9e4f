"""The collectives at the boundaries of a tensor-parallel region, forward and backward.

Outside a region the ranks hold copies of the activations or, with sequence parallelism, one part
of the sequence each. Inside it they all see the whole sequence and hold different features.

A layer has so many of them that a GPU would record more timing events than it runs kernels. So
there their time counts towards the forward or the backward pass.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from runner.distributed.groups import ProcessGroups, wait

SEQUENCE = 1  # activations are [batch, sequence, features]

Pending = Callable[[], Tensor]  # waits for a collective, and returns its result


def copy_to_tp_region(x: Tensor, mesh: ProcessGroups) -> Tensor:
    """Identity in forward and all-reduce in backward.

    Under sequence parallelism, all-gather in forward and reduce-scatter in backward.
    """
    return x if mesh.tp.size == 1 else _cross(x, mesh, entering=True)


def reduce_from_tp_region(partial: Tensor, mesh: ProcessGroups) -> Tensor:
    """All-reduce `partial`, possibly in place. Under sequence parallelism, reduce-scatter it."""
    return partial if mesh.tp.size == 1 else _cross(partial, mesh, entering=False)


def own_positions(x: Tensor, mesh: ProcessGroups) -> Tensor:
    """The part of the sequence that this rank holds outside a region."""
    return x.chunk(mesh.tp.size, SEQUENCE)[mesh.tp.rank] if mesh.sequence_parallel else x


def start_gather(x: Tensor, mesh: ProcessGroups) -> Pending:
    """Under sequence parallelism, all-gather the sequence into one tensor."""
    if not mesh.sequence_parallel:
        return lambda: x
    parts = x.new_empty(mesh.tp.size, *x.shape)
    works = mesh.tp.start_all_gather_into(parts, x.contiguous())

    def gathered() -> Tensor:
        wait(works, timed_on_gpu=False)
        return parts.transpose(0, 1).flatten(1, 2)  # a view, for a batch of one

    return gathered


def start_reduce(partial: Tensor, mesh: ProcessGroups) -> Pending:
    """All-reduce `partial` in place or, under sequence parallelism, reduce-scatter it."""
    if mesh.sequence_parallel:
        parts = partial.unflatten(SEQUENCE, (mesh.tp.size, -1)).transpose(0, 1).contiguous()
        total = torch.empty_like(parts[0])
        works = mesh.tp.start_reduce_scatter_into(total, parts)
    else:
        works = mesh.tp.start_all_reduce_(total := partial.contiguous())

    def reduced() -> Tensor:
        wait(works, timed_on_gpu=False)
        return total

    return reduced


def shape_across(x: Tensor, mesh: ProcessGroups, *, entering: bool) -> list[int]:
    """The shape that `x` has after entering or leaving a tensor-parallel region."""
    shape = list(x.shape)
    if mesh.sequence_parallel:
        length = shape[SEQUENCE]
        shape[SEQUENCE] = length * mesh.tp.size if entering else length // mesh.tp.size
    return shape


def _cross(x: Tensor, mesh: ProcessGroups, *, entering: bool) -> Tensor:
    if torch.compiler.is_compiling():
        return cast(Tensor, _cross_operator(x, mesh.name, entering))
    return cast(Tensor, _Cross.apply(x, mesh, entering))


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: ProcessGroups, entering: bool) -> Tensor:
        ctx.mesh, ctx.entering = mesh, entering
        return (start_gather if entering else start_reduce)(x.detach(), mesh)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.entering:  # other nodes may hold the same gradient
            return start_reduce(grad.clone(), ctx.mesh)(), None, None
        return start_gather(grad, ctx.mesh)(), None, None


@torch.library.custom_op("lockstep::cross_tp_border", mutates_args=())
def _cross_operator(x: Tensor, mesh: str, entering: bool) -> Tensor:
    """`_Cross` as one operator, which a compiled graph can hold. It must not return its input."""
    copy = x.clone(memory_format=torch.contiguous_format)
    return (start_gather if entering else start_reduce)(
        copy, ProcessGroups.named(mesh)
    )().contiguous()


@_cross_operator.register_fake
def _(x: Tensor, mesh: str, entering: bool) -> Tensor:
    return x.new_empty(shape_across(x, ProcessGroups.named(mesh), entering=entering))


def _save_direction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.mesh, ctx.entering = inputs


_cross_operator.register_autograd(
    lambda ctx, grad: (_cross_operator(grad, ctx.mesh, not ctx.entering), None, None),
    setup_context=_save_direction,
)
