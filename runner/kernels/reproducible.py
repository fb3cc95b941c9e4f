"""Calling kernels so that an element's bits don't depend on the tensor that it happens to be in.

A BLAS library chooses its kernel by strides and alignment, and a CPU kernel rounds differently in
its scalar remainder loop. Both vary with how a tensor is sharded.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT_BYTES = {"cpu": 64, "cuda": 256, "meta": 1}
VECTOR_ELEMENTS = 128  # no CPU's vector is longer
# Elements converted at a time. On a CPU they then stay in the cache.
CHUNK_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 26, "meta": 1 << 26}


def standalone(*pieces: Tensor, dim: int = 0) -> Tensor:
    """`pieces` joined, contiguous and aligned like a new tensor, wherever they were cut from."""
    if len(pieces) > 1:
        return torch.cat(pieces, dim)
    (x,) = pieces
    if x.is_contiguous() and x.data_ptr() % ALIGNMENT_BYTES[x.device.type] == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_standalone_gradient(x: Tensor) -> Tensor:
    """`x`, whose gradient will have the same strides and alignment on every layout."""
    return cast(Tensor, _StandaloneGradient.apply(x))


def padded(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """An element-wise `function`, with every element in the vector loop, forward and backward."""
    shape = torch.broadcast_shapes(
        *(x.shape for x in tensors_among([*arguments, *options.values()]))
    )
    padding = -shape.numel() % VECTOR_ELEMENTS

    def flat(x: Tensor) -> Tensor:
        x = x.expand(shape).contiguous().view(-1)
        return F.pad(x, (0, padding), value=1) if padding else x

    arguments, options = map_tensors(flat, arguments, options)
    y = function(*arguments, **options)
    return with_standalone_gradient((y[:-padding] if padding else y).view(shape))


def row_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views of whole rows of `tensor`, small enough that a temporary copy of one costs little."""
    tensor = torch.atleast_1d(tensor)
    if tensor.numel():
        rows = CHUNK_ELEMENTS[tensor.device.type] * len(tensor) // tensor.numel()
        yield from tensor.split(max(1, rows))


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
