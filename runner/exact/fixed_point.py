"""Gradients accumulated as 64-bit integers, whose sum has the same bits in any order.

each micro-batch   total += long(gradient × 2^44 / loss scale)
after backward     all-reduce or reduce-scatter `total`, and divide it by that factor
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from runner.exact.fusion import compiled_exactly
from runner.kernels.reproducible import row_chunks
from runner.kernels.threads import all_threads

# The gradient of the mean loss then has a resolution of 6e-14, and a range of 2^19.
FRACTION_BITS = 44
# A micro-batch may add to a weight this many times, as when layers share it, without an overflow.
HEADROOM = 64
MOST_EXTREMES = 4096  # that are kept, before they are reduced to one


class FixedPoint:
    """The number format of one step's accumulators, and the largest value that went into them."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device, self.is_compiled = device, False
        self.reset(loss_scale=1.0)

    def reset(self, loss_scale: float) -> None:
        self.factor = 2.0 ** (FRACTION_BITS - round(math.log2(loss_scale)))
        self._factor_on_device = torch.full((), self.factor, device=self.device)  # for the compiler
        self._extremes: list[Tensor] = []
        self._vectors: list[tuple[Tensor, Tensor]] = []  # totals, and what is yet to be added

    def encode(self, values: Tensor) -> Tensor:
        return values.float().mul(self.factor).long()

    def decode(self, totals: Tensor, out: Tensor) -> None:
        with all_threads():
            for part, integers in zip(row_chunks(out), row_chunks(totals), strict=True):
                part.copy_(integers).mul_(1 / self.factor)

    def add_(self, total: Tensor, pieces: Sequence[Tensor], dim: int, scale: Tensor | None) -> None:
        """`total += encode(torch.cat(pieces, dim) * scale)`, and observe those values."""
        factor = self.factor if scale is None else scale * self.factor
        with all_threads():
            if self.is_compiled and total.dim() > 1 and total.numel():
                factor = self._factor_on_device if scale is None else factor
                detached = total.detach(), [piece.detach() for piece in pieces]
                self._note(compiled_exactly(_add_at_once_)(*detached, dim, factor))
                return
            parts = total.split([x.size(dim) for x in pieces], dim) if pieces[1:] else [total]
            for part, piece in zip(parts, pieces, strict=True):
                for into, values in zip(row_chunks(part), row_chunks(piece), strict=True):
                    self._note(*_add_chunk_(into, values, factor))

    def add_vector_(self, total: Tensor, values: Tensor) -> None:
        """By the next `flush`. Alone, a bias or a gain would take the time of its launches."""
        self._vectors.append((total, values))

    def flush(self) -> None:
        if self._vectors:
            (totals, values), self._vectors = zip(*self._vectors, strict=True), []
            self.observe(joined := torch.cat([vector.float() for vector in values]), terms=1)
            terms = torch.split(self.encode(joined), [total.size(0) for total in totals])
            for total, term in zip(totals, terms, strict=True):  # a total may come twice
                total.add_(term)

    def observe(self, values: Tensor, terms: int) -> None:
        """Note the size of `values`, of which up to `terms` are added to one element."""
        if values.numel():
            factor = self.factor * max(1, terms / HEADROOM)
            self._note(*(extreme.float() * factor for extreme in values.aminmax()))

    def overflow_ratio(self, micro_batches: int) -> Tensor | float:
        """Below 1, no sum of the step's `micro_batches` overflowed. It keeps an inf or a NaN."""
        if not self._extremes:
            return 0.0
        return self._peak().double() * (micro_batches * HEADROOM / 2.0**63)

    def _note(self, *extremes: Tensor) -> None:
        self._extremes += extremes
        if len(self._extremes) > MOST_EXTREMES:
            self._extremes = [self._peak()]

    def _peak(self) -> Tensor:
        return torch.hstack(self._extremes).abs().amax()


class IntegerAccumulator:
    """Stands in for a weight's fp32 `main_grad`, with the tensor methods that layers use on it."""

    dtype = torch.float32  # of what is added

    def __init__(self, total: Tensor, number_format: FixedPoint) -> None:
        self.total, self.format = total, number_format

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["IntegerAccumulator"]:
        return [
            IntegerAccumulator(part, self.format) for part in self.total.split(list(sizes), dim)
        ]

    def add_(self, grad: Tensor) -> "IntegerAccumulator":
        if grad.dim() == 1:
            self.format.add_vector_(self.total, grad)
        else:
            self.format.add_(self.total, [grad], 0, None)
        return self

    def add_joined_(self, pieces: Sequence[Tensor], dim: int) -> None:
        """`add_(torch.cat(pieces, dim))`, without that copy."""
        self.format.add_(self.total, pieces, dim, None)

    def addcmul_(self, grad: Tensor, scale: Tensor) -> "IntegerAccumulator":
        self.format.add_(self.total, [grad], 0, scale)
        return self

    def index_add_(self, dim: int, index: Tensor, rows: Tensor) -> "IntegerAccumulator":
        with all_threads():
            self.format.observe(rows, terms=len(index))
            terms = self.format.encode(rows)
        self.total.index_add_(dim, index, terms)
        return self

    def add_broadcast_(self, grad: Tensor, ranks: int) -> None:
        """Add the gradient of the weight's broadcast to `grad`'s shape, as `ranks` ranks do."""
        self.format.observe(grad, terms=ranks * grad.numel() // self.total.numel())
        self.total.add_(self.format.encode(grad).sum_to_size(self.total.shape))


def _add_chunk_(total: Tensor, values: Tensor, factor: Tensor | float) -> tuple[Tensor, Tensor]:
    """Returns the least and the greatest term. The product also puts `values` in row order."""
    scaled = torch.mul(values.float(), factor, out=torch.empty_like(total, dtype=torch.float32))
    total.add_(scaled.long())
    return scaled.aminmax()


def _add_at_once_(total: Tensor, pieces: list[Tensor], dim: int, factor: Tensor) -> Tensor:
    """The same for the compiler. With the greatest magnitude of each row, it is a single kernel."""
    scaled = torch.cat(pieces, dim).float() * factor
    total.add_(scaled.long())
    return scaled.abs().amax(-1).flatten()
