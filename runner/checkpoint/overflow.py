"""Recognizing weights that a diverged run left behind, without running the model."""

import torch
from torch import Tensor

from runner.errors import DivergedError

# The square of a larger number is infinite in fp32 and bf16, so no norm layer can take it.
LARGEST_WEIGHT = torch.finfo(torch.float32).max ** 0.5


def has_overflowed(weight: Tensor) -> bool:
    """Large negative values don't count, as masks hold those by design."""
    return bool(
        weight.is_floating_point() and weight.numel() and not weight.max().item() < LARGEST_WEIGHT
    )


def overflow_message(name: str) -> str:
    return f"{name} has values that are not finite, or too large to square"


def refuse_overflowed(name: str, weight: Tensor) -> None:
    if has_overflowed(weight):
        raise DivergedError(
            f"these weights have diverged: {overflow_message(name)}; use an earlier checkpoint"
        )
