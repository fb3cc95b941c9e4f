"""`train.compile` under `train.exact`, where it must not change a bit.

Inductor orders a sum by its shapes, and has an exp and a tanh of its own, so a compiled block would
round unlike an eager one, and differently at each tp size. It therefore gets only arithmetic that
has one right answer: integers, casts, comparisons, and IEEE 754's +, − and ×. That covers what the
mode adds to a step, which in eager mode takes a pass over memory for each operation.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

T = TypeVar("T")

# Round after each operation as eager mode does, and never contract a product and a sum into an FMA.
AS_IN_EAGER_MODE: dict[str, Any] = {"emulate_precision_casts": True}


@functools.cache
def compiled_exactly(function: Callable[..., T]) -> Callable[..., T]:
    """`function` as fused kernels, which serve tensors of any size."""
    compiled = torch.compile(function, dynamic=True, options=AS_IN_EAGER_MODE)

    def call(*arguments: object) -> T:
        if _get_current_dispatch_mode() is not None:  # selective recomputation must see each op
            return function(*arguments)
        with torch._C.DisableTorchFunction():  # or the compiler would trace `RegionGuard`
            return compiled(*arguments)

    return call
