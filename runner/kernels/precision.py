"""Computing in half precision from fp32 weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

MATMULS = frozenset({
    *(F.linear, F.scaled_dot_product_attention, torch.einsum),
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm),
})  # fmt: skip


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
        if func not in MATMULS:
            return func(*args, **kwargs or {})
        named = {name: self._round(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._round, args), **named).to(self.dtype)

    def _round(self, value: object) -> object:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.dtype).float()
        return value
