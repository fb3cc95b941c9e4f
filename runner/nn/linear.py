"""Autograd for a tensor-parallel linear layer, whose arithmetic is that of `mesh.numerics`.

    column-parallel   x [batch, sequence, inputs]       ->  [batch, sequence, outputs / tp]
    row-parallel      x [batch, sequence, inputs / tp]  ->  [batch, sequence, outputs]

Backward adds the weights' gradients straight to their `main_grad`. Eager mode runs this as an
autograd function. Under `torch.compile` and selective recomputation it is one custom operator each
way, which keeps it whole in the graph.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor

from runner.distributed.collectives import shape_across
from runner.distributed.mesh import Mesh
from runner.distributed.numerics import LinearSplit, Numerics
from runner.errors import InputError
from runner.kernels.host import value_of
from runner.kernels.matmul import (
    compute_weight,
    gradient_target,
    main_grad,
    new_gradient,
)

_as_operator = ContextVar("as_operator", default=False)


@contextlib.contextmanager
def as_single_operator() -> Iterator[None]:
    """Inside, a dispatch mode sees each linear layer as one operator, collectives included."""
    token = _as_operator.set(True)
    try:
        yield
    finally:
        _as_operator.reset(token)


def parallel_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    mesh: Mesh,
    *,
    row: bool,
    placed_like: Sequence[Tensor] | None = None,
) -> Tensor:
    """`F.linear` with `weights` stacked.

    A column-parallel layer enters a tensor-parallel region. A `row`-parallel one leaves it, so its
    `bias` is added once on each rank. Computed weights have no placement, and are `placed_like`
    parameters.
    """
    x = x if row else mesh.numerics.as_replicated(x)
    arguments = x, weights, bias, mesh, row, placed_like or weights
    return mesh.numerics.own_arithmetic(_linear, *arguments, returns_split=not row)


def _linear(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    mesh: Mesh,
    row: bool,
    placed_like: Sequence[Tensor],
) -> Tensor:
    split = mesh.numerics.linear_split(placed_like, row=row)
    matrices = [compute_weight(weight) for weight in weights]
    inputs = x.to(matrices[0].dtype) if matrices[0].dtype.itemsize == 2 else x
    if torch.compiler.is_compiling() or _as_operator.get():
        # The operator for backward runs only if one of its results is needed.
        in_place = x.requires_grad and all(
            hasattr(weight, "handle") and not weight._backward_hooks for weight in weights
        )
        handles = [cast(Any, weight).handle for weight in weights] if in_place else []
        y = _forward_operator(
            inputs, bias, list(weights), matrices, handles, split.widths, mesh.name, row
        )
    elif torch.is_grad_enabled():
        y = _Linear.apply(inputs, bias, mesh.numerics, split, *weights)
    else:
        y = mesh.numerics.linear_forward(inputs, bias, matrices, split)
    return cast(Tensor, y.to(x.dtype))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        numerics: Numerics,
        split: LinearSplit,
        *weights: Tensor,
    ) -> Tensor:
        ctx.numerics, ctx.split, ctx.weights = numerics, split, weights
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4:]) else None)
        y = numerics.linear_forward(x, bias, [*map(compute_weight, weights)], split)
        return y.detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights = ctx.saved_tensors, ctx.weights
        targets = [
            gradient_target(weight) if needed else (main_grad(weight), None)
            for weight, needed in zip(weights, ctx.needs_input_grad[4:], strict=True)
        ]
        main_grads, returned = zip(*targets, strict=True)
        matrices = [*map(compute_weight, weights)]
        grad_x = ctx.numerics.linear_backward(grad, x, matrices, main_grads, ctx.split)
        grad_bias = ctx.numerics.bias_gradient(grad, ctx.split) if ctx.needs_input_grad[1] else None
        return grad_x, grad_bias, None, None, *returned


@torch.library.custom_op("lockstep::linear", mutates_args=())
def _forward_operator(
    x: Tensor,
    bias: Tensor | None,
    weights: list[Tensor],  # only so that autograd knows of them
    matrices: list[Tensor],
    handles: list[Tensor],  # of weak references to the weights, to accumulate gradients in place
    widths: list[int],
    mesh: str,
    row: bool,
) -> Tensor:
    return Mesh.named(mesh).numerics.linear_forward(x, bias, matrices, LinearSplit(row, widths))


@_forward_operator.register_fake
def _(
    x: Tensor,
    bias: object,
    weights: list[Tensor],
    matrices: object,
    handles: object,
    widths: object,
    mesh: str,
    row: bool,
) -> Tensor:
    *shape, _ = shape_across(x, Mesh.named(mesh), entering=not row)
    return x.new_empty(*shape, sum(weight.size(0) for weight in weights))


@torch.library.custom_op("lockstep::linear_backward", mutates_args=())
def _backward_operator(
    grad: Tensor,
    x: Tensor | None,
    matrices: list[Tensor],
    handles: list[Tensor],
    widths: list[int],
    mesh: str,
    row: bool,
) -> list[Tensor]:
    """The input's gradient and, without `handles`, the weights'.

    `main_grad` is reached through a handle rather than passed in. Declaring that it is changed
    would make the compiler copy it, and under FSDP it doesn't exist during the forward pass.
    """
    returned = [] if handles or x is None else [*map(new_gradient, matrices)]
    main_grads = [
        *returned,
        *(getattr(value_of(handle)(), "main_grad", None) for handle in handles),
    ]
    if any(into is None for into in main_grads):
        raise InputError(
            "a layer has a gradient though the next layer passes none back to it, as after a "
            "detach(); that needs train.compile=false, and no train.recompute=selective"
        )
    numerics, split = Mesh.named(mesh).numerics, LinearSplit(row, widths)
    return [numerics.linear_backward(grad, x, matrices, main_grads, split), *returned]


@_backward_operator.register_fake
def _(
    grad: Tensor,
    x: Tensor | None,
    matrices: list[Tensor],
    handles: list[Tensor],
    widths: object,
    mesh: str,
    row: bool,
) -> list[Tensor]:
    *shape, _ = shape_across(grad, Mesh.named(mesh), entering=row)
    returned = [] if handles or x is None else map(new_gradient, matrices)
    return [grad.new_empty(*shape, matrices[0].size(1)), *returned]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, weights, matrices, handles, ctx.widths, ctx.mesh, ctx.row = inputs
    ctx.count, ctx.has_bias = len(weights), bias is not None
    learns = any(weight.requires_grad for weight in weights)
    ctx.save_for_backward(x if learns else None, *matrices, *handles)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[object, ...]:
    x, *saved = ctx.saved_tensors
    matrices, handles = saved[: ctx.count], saved[ctx.count :]
    grad_x, *returned = _backward_operator(
        grad, x, matrices, handles, ctx.widths, ctx.mesh, ctx.row
    )
    nothing = [None] * ctx.count
    numerics, split = Mesh.named(ctx.mesh).numerics, LinearSplit(ctx.row, ctx.widths)
    grad_bias = numerics.bias_gradient(grad, split) if ctx.has_bias else None
    # An empty list counts as a list of tensors, whose gradient must be a list too.
    for_lists: tuple[object, ...] = nothing, [None] * len(handles), None if ctx.widths else []
    return grad_x, grad_bias, returned or nothing, *for_lists, None, None


_forward_operator.register_autograd(_differentiate, setup_context=_save)
