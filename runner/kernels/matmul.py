"""Matrix products, each by the fastest kernel for the machine, the size and the precision."""

import functools
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# oneDNN takes some 20 µs to start a product, which smaller ones don't win back.
ONEDNN_MIN_MULTIPLICATIONS = 1 << 21
PACK_MIN_ELEMENTS, PACK_FOR_ROWS = 1 << 16, 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in the dtype of `x`. It keeps no half-precision copy of the weight."""
    if torch.compiler.is_compiling():  # the compiler picks kernels itself
        if weight.dtype != x.dtype:  # cast it again in backward, rather than save the copy
            weight = checkpoint(
                _cast, weight, x.dtype, use_reentrant=False, preserve_rng_state=False
            )
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
    if (packed := vars(weight).get("packed")) is not None and x.numel():
        rounded = None if bias is None else bias.to(x.dtype).to(packed.dtype)
        return _onednn_linear(x.to(packed.dtype), packed, rounded).to(x.dtype)
    if x.dtype == weight.dtype == torch.float32 and not (x.is_cpu and _mkl_is_slow()):
        return F.linear(x, weight, bias).to(x.dtype)  # nothing to round, and no better kernel
    if not torch.is_grad_enabled():
        return matmul(x, weight.T, bias)
    return cast(Tensor, _Linear.apply(x, weight, bias))


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype)


def pack(weight: Tensor, dtype: torch.dtype) -> None:
    """Give `linear` a copy, in oneDNN's blocked layout, of a weight that will never change.

    Otherwise each product rearranges the weight, which for a few rows is most of the work.
    """
    if (
        weight.is_cpu
        and weight.numel() >= PACK_MIN_ELEMENTS
        and torch.backends.mkldnn.is_available()
    ):
        kernel = dtype if dtype == torch.bfloat16 and _has_bf16() else torch.float32
        rounded = weight.detach().to(dtype).to(kernel)
        vars(weight)["packed"] = torch.ops.mkldnn._reorder_linear_weight(rounded, PACK_FOR_ROWS)


def matmul(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix + bias` in the dtype of `x`, outside autograd. `matrix` may be transposed."""
    dtype, rows = x.dtype, x.flatten(0, -2) if x.dim() > 1 else x[None]
    matrix, bias = matrix.to(dtype), None if bias is None else bias.to(dtype)
    kernel = _kernel(x.device.type, dtype, rows.size(0) * matrix.numel())
    if kernel != dtype:
        rows, matrix, bias = rows.float(), matrix.float(), None if bias is None else bias.float()
    if x.is_cpu and _suits_onednn(kernel, rows.size(0) * matrix.numel()):
        result = _onednn_linear(rows, matrix.T, bias)
    else:
        result = rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)
    return result.to(dtype).view(*x.shape[:-1], matrix.size(1))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of the weight that took `x` to an output whose gradient is `grad`."""
    return _weight_gradient(grad.reshape(-1, grad.size(-1)), x.reshape(-1, x.size(-1))).contiguous()


def add_weight_gradient(total: Tensor | None, grad: Tensor, x: Tensor) -> Tensor:
    """Add the `weight_gradient` of two matrices to `total`, in place and in fp32 at least.

    Start from None. The sum may lie transposed in memory, where that spares a copy for each term.
    """
    if total is None:
        return _weight_gradient(grad, x).to(torch.promote_types(grad.dtype, torch.float32))
    if total.dtype == grad.dtype == x.dtype and not _by_onednn(grad, x):
        return total.addmm_(grad.T, x)
    return total.add_(_weight_gradient(grad, x))


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    x = x.to(grad.dtype)
    if not _by_onednn(grad, x):
        return matmul(grad.T, x)
    # oneDNN wants its left side row by row, so copy whichever way moves fewer elements.
    if grad.numel() <= x.numel() + grad.size(1) * x.size(1):
        return matmul(grad.T.contiguous(), x)
    return matmul(x.T.contiguous(), grad).T


def _by_onednn(grad: Tensor, x: Tensor) -> bool:
    return grad.is_cpu and _suits_onednn(grad.dtype, grad.numel() * x.size(1))


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Private, and the only way to oneDNN's products that takes plain tensors.
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


def _kernel(device: str, dtype: torch.dtype, multiplications: int) -> torch.dtype:
    """The dtype to multiply in. A CPU without native half precision is 30 times faster in fp32."""
    if device != "cpu" or dtype.itemsize > 2:
        return dtype
    native = dtype == torch.bfloat16 and _suits_onednn(dtype, multiplications)
    return dtype if native and _has_bf16() else torch.float32


def _suits_onednn(dtype: torch.dtype, multiplications: int) -> bool:
    if multiplications < ONEDNN_MIN_MULTIPLICATIONS or dtype == torch.float64:
        return False
    return _mkl_is_slow() or (dtype == torch.bfloat16 and _has_bf16())


@functools.cache
def _mkl_is_slow() -> bool:
    """MKL, PyTorch's default, leaves the AVX-512 of AMD's CPUs unused: half of their speed."""
    return bool(_cpu().get("avx512_f")) and "AMD" in _cpu().get("cpu_name", "")


@functools.cache
def _has_bf16() -> bool:
    return bool(_cpu().get("avx512_bf16") or _cpu().get("amx_bf16"))


def _cpu() -> dict[str, Any]:
    known = torch.backends.mkldnn.is_available() and hasattr(torch.cpu, "get_capabilities")
    return dict(torch.cpu.get_capabilities()) if known else {}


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
