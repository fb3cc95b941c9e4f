"""Norms over the last dimension that compute in fp32, but save their input in its own dtype.

`torch.compile` gets the plain formulas: it fuses the casts, and repeats them in backward by itself.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.kernels.threaded_operators import threaded_operators


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if x.dtype == torch.float32:
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    if _is_eager_training():
        return cast(Tensor, _LayerNorm.apply(x, weight, bias, eps))
    return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if _is_eager_training():
        return cast(Tensor, _RmsNorm.apply(x, weight, eps))
    return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)


def _is_eager_training() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        y, mean, rstd = torch.native_layer_norm(x.float(), weight.shape, weight, bias, eps)
        ctx.save_for_backward(x, mean, rstd, weight, bias)
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, rstd, weight, bias = ctx.saved_tensors
        grads = torch.ops.aten.native_layer_norm_backward(
            grad.float(),
            x.float(),
            weight.shape,
            mean,
            rstd,
            weight,
            bias,
            ctx.needs_input_grad[:3],
        )
        return *grads, None  # autograd casts each to its input's dtype


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, rstd = torch._fused_rms_norm(x.float(), weight.shape, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rstd, weight = ctx.saved_tensors
        if x.is_cuda:  # only CUDA has this kernel
            grads = torch.ops.aten._fused_rms_norm_backward(
                grad.float(), x.float(), weight.shape, rstd, weight, ctx.needs_input_grad[:2]
            )
            return *grads, None
        with threaded_operators():
            normed, learns = x * rstd, ctx.needs_input_grad[1]
            terms = grad * normed
            grad_weight = terms.sum_to_size(weight.shape).clone() if learns else None
            projection = terms.mul_(weight).mean(-1, keepdim=True)
            grad_x = torch.mul(grad, weight, out=terms).addcmul_(normed, projection, value=-1)
            return grad_x.mul_(rstd), grad_weight, None
