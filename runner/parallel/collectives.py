"""The ways into and out of a tensor-parallel region, with their gradients.

Outside a region the ranks hold copies of the activations or, with sequence parallelism, one part
of the sequence each. Inside it they all see the whole sequence and hold different features.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from runner.kernels.matmul import linear, matmul, weight_gradient
from runner.parallel.mesh import Mesh, wait

SEQUENCE = 1  # activations are [batch, sequence, features]


def copy_to_tp_region(x: Tensor, mesh: Mesh) -> Tensor:
    """The whole sequence of `x`. In backward, the ranks' gradients are summed."""
    return x if mesh.tp.size == 1 else cast(Tensor, communicate(_CopyToTpRegion, x, mesh))


def reduce_from_tp_region(partial: Tensor, mesh: Mesh) -> Tensor:
    """The sum of the ranks' `partial` results, which it may overwrite."""
    return (
        partial
        if mesh.tp.size == 1
        else cast(Tensor, communicate(_ReduceFromTpRegion, partial, mesh))
    )


def own_positions(x: Tensor, mesh: Mesh) -> Tensor:
    """The part of the sequence that this rank holds outside a region."""
    return x.chunk(mesh.tp.size, SEQUENCE)[mesh.tp.rank] if mesh.sequence_parallel else x


def copy_to_tp_region_and_matmul(
    x: Tensor, weights: Sequence[Tensor], mesh: Mesh
) -> tuple[Tensor, ...]:
    """`copy_to_tp_region`, then a product with each of `weights`."""
    return tuple(communicate(_CopyAndMatmul, x, mesh, *weights))


def communicate(function: type[torch.autograd.Function], *arguments: object) -> Any:
    """Apply `function` outside any compiled graph, where a collective can give wrong results."""
    if torch.compiler.is_compiling():  # `disable` as a decorator would import the compiler
        return torch.compiler.disable(function.apply)(*arguments)
    return function.apply(*arguments)


def _all_gather(x: Tensor, mesh: Mesh) -> Tensor:
    return torch.cat(mesh.tp.all_gather(x), SEQUENCE) if mesh.sequence_parallel else x


def _start_reduce(x: Tensor, mesh: Mesh) -> tuple[Tensor, list[dist.Work]]:
    if mesh.sequence_parallel:
        return mesh.tp.start_reduce_scatter(x, SEQUENCE)
    x = x.contiguous()
    return x, mesh.tp.start_all_reduce_(x)


def _reduce(x: Tensor, mesh: Mesh) -> Tensor:
    total, works = _start_reduce(x, mesh)
    wait(works)
    return total


class _CopyToTpRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: Mesh) -> Tensor:
        ctx.mesh = mesh
        return _all_gather(x, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _reduce(grad.clone(), ctx.mesh), None  # other nodes may hold the same gradient


class _ReduceFromTpRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, mesh: Mesh) -> Tensor:
        ctx.mesh = mesh
        return _reduce(partial.detach(), mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_gather(grad, ctx.mesh), None


class _CopyAndMatmul(torch.autograd.Function):
    """One node, so that the input's gradient travels while those of the weights are computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: Mesh, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.mesh = mesh
        ctx.save_for_backward(x, *weights)  # only this rank's positions are kept
        sequence = _all_gather(x, mesh)
        return tuple(linear(sequence, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        sequence = _all_gather(x, ctx.mesh)
        partial = matmul(grads[0], weights[0])
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            partial += matmul(grad, weight)
        grad_x, works = _start_reduce(partial, ctx.mesh)
        grad_weights = [
            weight_gradient(grad, sequence) if needed else None
            for grad, needed in zip(grads, ctx.needs_input_grad[2:], strict=True)
        ]
        wait(works)
        return grad_x, None, *grad_weights
