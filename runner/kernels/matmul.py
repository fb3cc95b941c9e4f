"""Matmuls in the activations' dtype, on any device."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from runner.kernels import cpu


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`. It keeps no half-precision copy of the weight."""
    if torch.compiler.is_compiling():  # the compiler picks kernels itself
        if weight.dtype != x.dtype:  # cast it again in backward, rather than save the copy
            weight = checkpoint(
                _cast, weight, x.dtype, use_reentrant=False, preserve_rng_state=False
            )
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    if (result := cpu.packed_linear(x, weight, bias)) is not None:
        return result
    if not torch.is_grad_enabled():
        return matmul(x, weight.T, bias)
    return cast(Tensor, _Linear.apply(x, weight, bias))


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype)


def matmul(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix + bias` in the dtype of `x`, outside autograd. `matrix` may be transposed."""
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    matrix, bias = matrix.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if x.is_cpu:
        result = cpu.matmul(rows, matrix, bias)
    else:
        result = rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)
    return result.view(*x.shape[:-1], matrix.size(1))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of the weight that took `x` to an output whose gradient is `grad`."""
    return matmul(grad.reshape(-1, grad.size(-1)).T.contiguous(), x.reshape(-1, x.size(-1)))


def add_weight_gradient(total: Tensor | None, grad: Tensor, x: Tensor) -> Tensor:
    """Add the `weight_gradient` of two matrices to `total`, in place and in fp32 at least."""
    gradient = weight_gradient(grad, x).to(torch.promote_types(grad.dtype, torch.float32))
    return gradient if total is None else total.add_(gradient)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul(x, weight.T, bias).detach()  # not a view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.size(-1))
        return (
            matmul(rows, weight).view(*grad.shape[:-1], weight.size(1)) if for_x else None,
            weight_gradient(rows, x) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
