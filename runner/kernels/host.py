"""Giving what the host knows to code on the device, without a host sync.

Arrays are copied with `to_device`. Anything else reaches a custom operator as a *handle*: a tensor
of one byte on the device, whose storage carries a Python object. The two simpler ways both hurt a
compiled graph. A number would be a constant in it, so no two layers could share it. And Inductor
takes a CPU tensor as unaligned, and with it all that is computed from the operator's results: each
later kernel would load 2 bytes at a time instead of 16.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(array: ArrayLike, device: torch.device) -> Tensor:
    """`torch.tensor(array, device=device)` would wait for the GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def new_handle(value: object, device: torch.device) -> Tensor:
    """A tensor from which `value_of` gives `value`. Views of it work too, but not copies."""
    handle = fake_handle(device)
    vars(handle.untyped_storage())["value"] = value
    return handle


def value_of(handle: Tensor | None) -> Any:
    return None if handle is None else vars(handle.untyped_storage())["value"]


def fake_handle(device: torch.device) -> Tensor:
    """What an operator's fake implementation returns for a handle."""
    return torch.empty(1, dtype=torch.uint8, device=device)
