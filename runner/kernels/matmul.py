"""Mixed precision: autocast, and matmuls that accumulate their weights' gradients in fp32.

The data-parallel engine gives a weight two attributes, as in Megatron-LM. `half_copy` is the weight
in the compute dtype, cast once a step. `main_grad` is its fp32 gradient, during a backward pass.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.kernels import cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

MATMULS = frozenset({
    *(F.linear, F.scaled_dot_product_attention, torch.einsum),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm),
})  # fmt: skip


class Accumulator(Protocol):
    """What a `Numerics` may put in place of a `main_grad`: the tensor methods that layers use."""

    dtype: torch.dtype  # of what is added

    def split(self, sizes: Sequence[int], dim: int = 0) -> Sequence["Accumulator"]: ...
    def add_(self, grad: Tensor) -> object: ...
    def addcmul_(self, grad: Tensor, scale: Tensor) -> object: ...
    def index_add_(self, dim: int, index: Tensor, rows: Tensor) -> object: ...


MainGrad = Tensor | Accumulator


def compute_weight(weight: Tensor) -> Tensor:
    """The tensor to multiply with. Under ZeRO and FSDP the weight is itself in half precision."""
    return getattr(weight, "half_copy", weight)


def main_grad(weight: Tensor) -> MainGrad | None:
    """The gradient to add to in place, or None if it must be returned through autograd."""
    return None if weight._backward_hooks else getattr(weight, "main_grad", None)


def matmul(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix + bias` in the dtype of `x`, outside autograd. `matrix` may be transposed."""
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    matrix, bias = matrix.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if x.is_cpu:
        result = cpu.matmul(rows, matrix, bias)
    else:
        result = rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)
    return result.view(*x.shape[:-1], matrix.size(1))


def add_weight_gradient_(total: MainGrad, grad: Tensor, x: Tensor) -> None:
    """Add to `total` the gradient of the weight that took `x` to an output with gradient `grad`."""
    grad, x = grad.reshape(-1, grad.size(-1)), x.reshape(-1, x.size(-1))
    if not isinstance(total, Tensor):
        total.add_(weight_gradient(grad, x))
    elif total.is_cpu:
        cpu.add_weight_gradient_(total, grad, x)
    elif total.dtype == grad.dtype or total.is_meta:  # PyTorch 2.11 has no `out_dtype` on meta
        total.addmm_(grad.T, x)
    else:
        torch.addmm(total, grad.T, x, out_dtype=total.dtype, out=total)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """That gradient alone, to be added to one in fp32."""
    if grad.is_cpu:
        return cpu.weight_gradient(grad.reshape(-1, grad.size(-1)), x.reshape(-1, x.size(-1)))
    if grad.is_cuda and grad.itemsize == 2:
        return torch.mm(grad.flatten(0, -2).T, x.flatten(0, -2), out_dtype=torch.float32)
    total = grad.new_zeros(grad.size(-1), x.size(-1), dtype=torch.float32)
    add_weight_gradient_(total, grad, x)
    return total


def new_gradient(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))


def gradient_target(weight: Tensor) -> tuple[MainGrad, Tensor | None]:
    """What backward adds the weight's gradient to, and what it then returns to autograd."""
    if (total := main_grad(weight)) is not None:
        return total, None
    returned = new_gradient(weight)
    return returned, returned


def stacked_view(matrices: Sequence[Tensor]) -> Tensor | None:
    """`torch.cat(matrices)` without a copy, if they lie one after another in memory."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    end = first.storage_offset()
    for matrix in matrices:
        follows = (
            matrix.untyped_storage() is first.untyped_storage() and matrix.storage_offset() == end
        )
        if not (follows and matrix.is_contiguous()):
            return None
        end += matrix.numel()
    return first.as_strided((sum(map(len, matrices)), first.size(1)), (first.size(1), 1))


@contextlib.contextmanager
def autocast(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Make matrix products and attention take and give `dtype`, whatever their inputs are."""
    if dtype == torch.float32 or device.type == "meta":
        yield
    elif device.type == "cpu":
        with _RoundedMatmuls(dtype):
            yield
    else:
        with torch.autocast(device.type, dtype):
            yield


class _RoundedMatmuls(TorchFunctionMode):
    """Rounds the inputs of a product, multiplies in fp32, and rounds the result.

    A GPU does the same, as it accumulates in fp32. PyTorch's own half-precision kernels are some
    30 times slower on a CPU without native support.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in MATMULS or "out" in (kwargs or {}):  # which autocast leaves alone too
            return func(*args, **kwargs or {})
        named = {name: self._round(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._round, args), **named).to(self.dtype)

    def _round(self, value: object) -> object:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.dtype).float()
        return value
