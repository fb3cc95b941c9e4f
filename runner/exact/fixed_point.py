"""Gradients accumulated as 64-bit integers, whose sum has the same bits in any order."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

FRACTION_BITS = (
    44  # so the gradient of the mean loss has a resolution of 6e-14, and a range of 2^19
)
# A micro-batch may add to a weight this many times, as when layers share it, without an overflow.
HEADROOM = 64
# Elements converted at a time. On a CPU they then stay in the cache.
CHUNK_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 26, "meta": 1 << 26}


class FixedPoint:
    """The number format of one step's accumulators, and the largest value that went into them."""

    def __init__(self) -> None:
        self.reset(loss_scale=1.0)

    def reset(self, loss_scale: float) -> None:
        self.factor = 2.0 ** (FRACTION_BITS - round(math.log2(loss_scale)))
        self._extremes: list[Tensor] = []

    def encode(self, values: Tensor) -> Tensor:
        return values.float().mul(self.factor).long()

    def observe(self, values: Tensor, terms: int = 1) -> None:
        """Note the size of `values`, of which up to `terms` are added to one element."""
        if values.numel():
            extremes = torch.stack(values.aminmax()).float()
            self._extremes.append(extremes * (terms / HEADROOM) if terms > HEADROOM else extremes)

    def overflow_ratio(self, micro_batches: int) -> Tensor | float:
        """Below 1, no sum of the step's `micro_batches` overflowed. It keeps an inf or a NaN."""
        if not self._extremes:
            return 0.0
        peak = torch.cat(self._extremes).abs().amax().double()
        return peak * (self.factor * micro_batches * HEADROOM / 2.0**63)


class Accumulator:
    """Stands in for a weight's fp32 `main_grad`, with the tensor methods that layers use on it."""

    dtype = torch.float32  # of what is added

    def __init__(self, total: Tensor, number_format: FixedPoint) -> None:
        self.total, self.format = total, number_format

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["Accumulator"]:
        return [Accumulator(part, self.format) for part in self.total.split(list(sizes), dim)]

    def add_(self, grad: Tensor) -> "Accumulator":
        self.format.observe(grad)
        for total, part in zip(row_chunks(self.total), row_chunks(grad), strict=True):
            total.add_(self.format.encode(part))
        return self

    def addcmul_(self, grad: Tensor, scale: Tensor) -> "Accumulator":
        return self.add_(grad * scale)

    def index_add_(self, dim: int, index: Tensor, rows: Tensor) -> "Accumulator":
        self.format.observe(rows, terms=len(index))
        self.total.index_add_(dim, index, self.format.encode(rows))
        return self

    def add_broadcast_(self, grad: Tensor, ranks: int) -> None:
        """Add the gradient of the weight's broadcast to `grad`'s shape, as `ranks` ranks do."""
        self.format.observe(grad, terms=ranks * grad.numel() // self.total.numel())
        self.total.add_(self.format.encode(grad).sum_to_size(self.total.shape))


def row_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views of whole rows of `tensor`, small enough that a temporary copy of one costs little."""
    tensor = torch.atleast_1d(tensor)
    if tensor.numel():
        rows = CHUNK_ELEMENTS[tensor.device.type] * len(tensor) // tensor.numel()
        yield from tensor.split(max(1, rows))
