"""Calling kernels so that an element's bits don't depend on the tensor that it happens to be in.

A BLAS library chooses its kernel by strides and alignment, and a CPU kernel rounds differently in
its scalar remainder loop. Both vary with how a tensor is sharded.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.kernels.threads import (
    GRAIN_ELEMENTS,
    all_threads,
    available_threads,
    backward_on_all_threads,
    one_thread,
)

ALIGNMENT_BYTES = {"cpu": 64, "cuda": 256, "meta": 1}
VECTOR_ELEMENTS = 128  # no CPU's vector is longer
# Elements that a thread converts at a time. On a CPU they then stay in the cache.
CHUNK_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 26, "meta": 1 << 26}


def standalone(*pieces: Tensor, dim: int = 0) -> Tensor:
    """`pieces` joined, contiguous and aligned like a new tensor, wherever they were cut from."""
    if len(pieces) > 1:
        return torch.cat(pieces, dim)
    (x,) = pieces
    return aligned(x.contiguous())


def standalone_parts(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Each of `x.split(widths, -1)`, standalone. Parts of one width take a single copy."""
    if len(widths) > 1 and len(set(widths)) == 1:
        parts = x.unflatten(-1, (len(widths), widths[0])).movedim(-2, 0).contiguous().unbind()
        return [*map(aligned, parts)]
    return [standalone(part) for part in torch.split(x, list(widths), -1)]


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy in the same order, at an address like that of a new tensor."""
    return x.clone() if x.data_ptr() % ALIGNMENT_BYTES[x.device.type] else x


def with_standalone_gradient(x: Tensor) -> Tensor:
    """`x`, whose gradient will have the same strides and alignment on every layout."""
    return cast(Tensor, _StandaloneGradient.apply(x))


def padded(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """An element-wise `function`, with every element in the vector loop, forward and backward."""
    inputs = tensors_among([*arguments, *options.values()])
    shape = inputs[0].shape if len(inputs) == 1 else torch.broadcast_tensors(*inputs)[0].shape
    # With enough for every thread, each gets an equal share, which must then be whole vectors.
    is_threaded = shape.numel() >= available_threads() * GRAIN_ELEMENTS
    padding = -shape.numel() % (VECTOR_ELEMENTS * (available_threads() if is_threaded else 1))

    def flat(x: Tensor) -> Tensor:
        x = x.expand(shape).contiguous().view(-1)
        return F.pad(x, (0, padding), value=1) if padding else x

    with all_threads() if is_threaded else one_thread():
        arguments, options = map_tensors(flat, arguments, options)
        y = function(*arguments, **options)
        y = with_standalone_gradient((y[:-padding] if padding else y).view(shape))
    if is_threaded:
        backward_on_all_threads(y, inputs)
    return y


def row_chunks(tensor: Tensor) -> Sequence[Tensor]:
    """Views of whole rows of `tensor`, small enough that a temporary copy of one costs little."""
    elements = CHUNK_ELEMENTS[tensor.device.type] * available_threads()
    if (size := tensor.numel()) <= elements:
        return [tensor] if size else []
    return torch.split(tensor, max(1, elements * tensor.size(0) // size))


def tensors_among(values: Iterable[object]) -> list[Tensor]:
    """Those among `values`, and in lists among them."""
    lists = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [x for items in lists for x in items if isinstance(x, Tensor)]


def map_tensors(
    change: Callable[[Tensor], Tensor], args: Iterable[Any], options: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, Tensor) else value

    return tuple(map(changed, args)), {name: changed(value) for name, value in options.items()}


class _StandaloneGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return standalone(grad)
