"""Fast products of a few rows with large weights, which is nearly all that decoding does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Below this, a weight stays in the processor's cache, and oneDNN's set-up costs more than it saves.
SMALLEST_WEIGHT = 1 << 16
TYPICAL_ROWS = 8


class PackedProducts(TorchFunctionMode):
    """Runs `F.linear` on a CPU from a copy of each weight in oneDNN's blocked layout.

    The stock product rearranges the weight on every call, which takes longer than the arithmetic.
    The weights must not change once they have been used.
    """

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[Tensor, Tensor] = {}

    @staticmethod
    def available(device: torch.device) -> bool:
        names = ("_reorder_linear_weight", "_linear_pointwise")
        return device.type == "cpu" and all(hasattr(torch.ops.mkldnn, name) for name in names)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and not kwargs:
            return self._linear(*args)
        return func(*args, **kwargs or {})

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        large = isinstance(weight, nn.Parameter) and weight.numel() >= SMALLEST_WEIGHT
        if not large or x.dtype != torch.float32 or not x.numel():
            return F.linear(x, weight, bias)
        if weight not in self._packed:
            self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
        return torch.ops.mkldnn._linear_pointwise(x, self._packed[weight], bias, "none", [], "")
