"""A tensor-parallel linear layer's matmuls and collectives, forward and backward.

In backward, the collectives overlap with the matmuls, and the weights' gradients are added straight
to their `main_grad`. Eager mode runs this as an autograd function. Under `torch.compile` and
selective recomputation it is one custom operator each way, which keeps it whole in the graph.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn

from runner.distributed.collectives import shape_across, start_gather, start_reduce
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.exact import sliced_linear
from runner.exact.regions import mark_split, unchecked
from runner.kernels import cpu
from runner.kernels.host import value_of
from runner.kernels.matmul import (
    MainGrad,
    add_weight_gradient_,
    compute_weight,
    main_grad,
    matmul,
    new_gradient,
    stacked_view,
)

_as_operator = ContextVar("as_operator", default=False)


class Prepackable(nn.Module):
    """A layer that multiplies by its `weight`, and on a CPU is faster with a packed copy of it."""

    weight: Tensor

    def prepack(self, dtype: torch.dtype) -> None:
        cpu.pack(self.weight, dtype)


@contextlib.contextmanager
def as_single_operator() -> Iterator[None]:
    """Inside, a dispatch mode sees each linear layer as one operator, collectives included."""
    token = _as_operator.set(True)
    try:
        yield
    finally:
        _as_operator.reset(token)


def parallel_linear(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, mesh: Mesh, *, row: bool
) -> Tensor:
    """`F.linear` with `weights` stacked. A column-parallel layer enters a tensor-parallel region
    and a `row`-parallel one leaves it, so the latter's `bias` is added once on each rank."""
    if mesh.exact_slices is None:
        return _linear(x, weights, bias, [], mesh, row)
    with unchecked():
        y = _linear(x, weights, bias, sliced_linear.slice_widths(weights, mesh, row=row), mesh, row)
    return y if row else mark_split(y)


def _linear(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    slices: list[int],
    mesh: Mesh,
    row: bool,
) -> Tensor:
    """`slices` has the widths that `sliced_linear` takes under `train.exact`, and is else empty."""
    matrices = [compute_weight(weight) for weight in weights]
    inputs = x.to(matrices[0].dtype) if matrices[0].dtype.itemsize == 2 else x
    if torch.compiler.is_compiling() or _as_operator.get():
        # The operator for backward runs only if one of its results is needed.
        in_place = x.requires_grad and all(
            hasattr(weight, "handle") and not weight._backward_hooks for weight in weights
        )
        handles = [cast(Any, weight).handle for weight in weights] if in_place else []
        y = _forward_operator(
            inputs, bias, list(weights), matrices, handles, slices, mesh.name, row
        )
    elif torch.is_grad_enabled():
        y = _Linear.apply(inputs, bias, slices, mesh, row, *weights)
    else:
        y = _forward(inputs, bias, matrices, slices, mesh, row)
    return cast(Tensor, y.to(x.dtype))


def _forward(
    x: Tensor,
    bias: Tensor | None,
    matrices: Sequence[Tensor],
    slices: list[int],
    mesh: Mesh,
    row: bool,
) -> Tensor:
    if slices:
        return sliced_linear.forward(x, bias, matrices, slices, mesh, row)
    if not row:
        x = start_gather(x, mesh)()
    if len(matrices) > 1 or (y := cpu.packed_linear(x, matrices[0], bias)) is None:
        y = matmul(x, _stacked(matrices).T, bias)
    return start_reduce(y, mesh)() if row and mesh.tp.size > 1 else y


def _backward(
    grad: Tensor,
    x: Tensor | None,
    matrices: Sequence[Tensor],
    main_grads: Sequence[MainGrad | None],
    slices: list[int],
    mesh: Mesh,
    row: bool,
) -> Tensor:
    """Return the input's gradient, and add the weights' to `main_grads`."""
    if slices:
        return sliced_linear.backward(grad, x, matrices, main_grads, slices, mesh, row)
    if row:
        grad = start_gather(grad, mesh)()
    gathering = None if row or x is None else start_gather(x, mesh)
    partial = matmul(grad, _stacked(matrices))
    x = gathering() if gathering else x
    reducing = None if row else start_reduce(partial, mesh)
    wanted = [into for into in main_grads if isinstance(into, Tensor)]
    if (
        x is not None
        and len(wanted) == len(main_grads)
        and (whole := stacked_view(wanted)) is not None
    ):
        add_weight_gradient_(whole, grad, x)
    elif x is not None:
        for into, columns in zip(main_grads, grad.split([*map(len, matrices)], -1), strict=True):
            if into is not None:
                add_weight_gradient_(into, columns, x)
    return reducing() if reducing else partial


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Buckets keep a layer's weights side by side, so this copies only if some are frozen."""
    view = stacked_view(matrices)
    return torch.cat(list(matrices)) if view is None else view


def _bias_gradient(grad: Tensor, slices: list[int], row: bool) -> Tensor:
    if slices and not row:
        return sliced_linear.column_bias_gradient(grad, slices)
    return grad.reshape(-1, grad.size(-1)).sum(0)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        slices: list[int],
        mesh: Mesh,
        row: bool,
        *weights: Tensor,
    ) -> Tensor:
        ctx.slices, ctx.mesh, ctx.row, ctx.weights = slices, mesh, row, weights
        ctx.save_for_backward(x if any(ctx.needs_input_grad[5:]) else None)
        y = _forward(x, bias, [*map(compute_weight, weights)], slices, mesh, row)
        return y.detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights = ctx.saved_tensors, ctx.weights
        returned = [
            new_gradient(weight) if needed and main_grad(weight) is None else None
            for weight, needed in zip(weights, ctx.needs_input_grad[5:], strict=True)
        ]
        main_grads = [
            main_grad(w) if new is None else new for w, new in zip(weights, returned, strict=True)
        ]
        matrices = [*map(compute_weight, weights)]
        grad_x = _backward(grad, x, matrices, main_grads, ctx.slices, ctx.mesh, ctx.row)
        grad_bias = _bias_gradient(grad, ctx.slices, ctx.row) if ctx.needs_input_grad[1] else None
        return grad_x, grad_bias, None, None, None, *returned


@torch.library.custom_op("lockstep::linear", mutates_args=())
def _forward_operator(
    x: Tensor,
    bias: Tensor | None,
    weights: list[Tensor],  # only so that autograd knows of them
    matrices: list[Tensor],
    handles: list[Tensor],  # of weak references to the weights, to accumulate gradients in place
    slices: list[int],
    mesh: str,
    row: bool,
) -> Tensor:
    return _forward(x, bias, matrices, slices, Mesh.named(mesh), row)


@_forward_operator.register_fake
def _(
    x: Tensor,
    bias: object,
    weights: list[Tensor],
    matrices: object,
    handles: object,
    slices: object,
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
    slices: list[int],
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
    return [_backward(grad, x, matrices, main_grads, slices, Mesh.named(mesh), row), *returned]


@_backward_operator.register_fake
def _(
    grad: Tensor,
    x: Tensor | None,
    matrices: list[Tensor],
    handles: list[Tensor],
    slices: object,
    mesh: str,
    row: bool,
) -> list[Tensor]:
    *shape, _ = shape_across(grad, Mesh.named(mesh), entering=row)
    returned = [] if handles or x is None else map(new_gradient, matrices)
    return [grad.new_empty(*shape, matrices[0].size(1)), *returned]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, weights, matrices, handles, ctx.slices, ctx.mesh, ctx.row = inputs
    ctx.count, ctx.has_bias = len(weights), bias is not None
    learns = any(weight.requires_grad for weight in weights)
    ctx.save_for_backward(x if learns else None, *matrices, *handles)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[object, ...]:
    x, *saved = ctx.saved_tensors
    matrices, handles = saved[: ctx.count], saved[ctx.count :]
    grad_x, *returned = _backward_operator(
        grad, x, matrices, handles, ctx.slices, ctx.mesh, ctx.row
    )
    nothing = [None] * ctx.count
    grad_bias = _bias_gradient(grad, ctx.slices, ctx.row) if ctx.has_bias else None
    # An empty list counts as a list of tensors, whose gradient must be a list too.
    for_lists: tuple[object, ...] = nothing, [None] * len(handles), None if ctx.slices else []
    return grad_x, grad_bias, returned or nothing, *for_lists, None, None


_forward_operator.register_autograd(_differentiate, setup_context=_save)
