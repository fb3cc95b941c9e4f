"""A short causal convolution of each feature by itself, which stays within documents.

It is a sum of shifted copies, in the projections' own order in memory. Unlike `conv1d`, that needs
no transposes, can mask each shift, and is one kernel when compiled.
"""

from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_convolution(x: Tensor, weight: Tensor, documents: Tensor | None = None) -> Tensor:
    """Of [batch, sequence, features], summed in fp32. Zeros come before a document's first token.

    `weight` is [features, 1, width], with the token's own tap last. `documents` is [batch,
    sequence], with another number for each document.
    """
    return cast(Tensor, _Convolution.apply(x, weight[:, 0].T.contiguous(), documents))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, documents: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, taps, documents)
        y = x * taps[-1]
        for shift, earlier in enumerate(_shifted(x, len(taps), documents, later=False), 1):
            y.addcmul_(earlier, taps[-1 - shift])
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, taps, documents = ctx.saved_tensors
        learns, x = ctx.needs_input_grad[1], x.to(taps.dtype)
        grad_x, grad_taps = grad * taps[-1], [(grad * x).sum((0, 1))] if learns else []
        for shift, later in enumerate(_shifted(grad, len(taps), documents, later=True), 1):
            grad_x.addcmul_(later, taps[-1 - shift])
            if learns:
                grad_taps.append((later * x).sum((0, 1)))
        return grad_x.to(grad.dtype), torch.stack(grad_taps[::-1]) if learns else None, None


def _shifted(x: Tensor, width: int, documents: Tensor | None, *, later: bool) -> Iterator[Tensor]:
    """For each token, the one that is 1, 2, ... `width - 1` places away in its document, or 0."""
    length, padding = x.size(1), (0, width - 1) if later else (width - 1, 0)
    padded = F.pad(x, (0, 0, *padding))
    others = None if documents is None else F.pad(documents, padding)
    for shift in range(1, width):
        start = shift if later else width - 1 - shift
        window = padded[:, start : start + length]
        if others is not None and documents is not None:
            is_same = others[:, start : start + length] == documents
            window = window * is_same[..., None].to(x.dtype)
        yield window
