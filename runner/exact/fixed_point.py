"""Gradients accumulated as 64-bit integers, whose sum has the same bits in any order.

    each micro-batch   total += long(gradient × 2^44 / loss scale)
    after backward     all-reduce or reduce-scatter `total`, and divide it by that factor

Autograd would first sum a parameter's uses in floating point, and which uses a rank sees depends on
the layout. So `separate_use` adds each one to the accumulator by itself.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from runner.distributed.placement import place, placement_of
from runner.exact.fusion import compiled_exactly
from runner.kernels.reproducible import row_chunks
from runner.kernels.threads import all_threads

# The gradient of the mean loss then has a resolution of 6e-14, and a range of 2^19.
FRACTION_BITS = 44
# A micro-batch may add to a weight this many times, as when layers share it, without an overflow.
HEADROOM = 64
MOST_EXTREMES = 4096  # that are kept, before they are reduced to one

Held = tuple[nn.Module, str, Tensor]  # a module, and the name and value of one of its parameters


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
            sizes = [piece.size(dim) for piece in pieces] if len(pieces) > 1 else None
            for part, piece in zip(
                total.split(sizes, dim) if sizes else [total], pieces, strict=True
            ):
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
            self.total.index_add_(dim, index, self.format.encode(rows))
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


class Source(NamedTuple):
    """The part of a parameter whose values a tensor has."""

    parameter: Tensor
    part: tuple[slice, ...] = ()


def source_of(tensor: Tensor) -> Source:
    source: Source = vars(tensor).get("source") or Source(tensor)
    return source


def separate_use(tensor: Tensor) -> Tensor:
    """A parameter, or one of `pieces_of` it, with a gradient of its own."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    source = source_of(tensor)
    use = cast(Tensor, _SeparateUse.apply(source.parameter, tensor.detach(), source.part, 1))
    vars(use)["source"] = source
    place(use, placement_of(tensor))
    return use


def pieces_of(parameter: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    """Contiguous copies of `parameter.split(sizes, dim)`."""
    pieces, whole = [], source_of(parameter).parameter
    for part, stop in zip(parameter.split(list(sizes), dim), accumulate(sizes), strict=True):
        pieces.append(part.clone(memory_format=torch.contiguous_format))
        index = *[slice(None)] * dim, slice(stop - part.size(dim), stop)
        vars(pieces[-1])["source"] = Source(whole, index)
    return pieces


def broadcast_use(parameter: Tensor, shape: torch.Size, tp_size: int) -> Tensor:
    """`parameter` broadcast to `shape`, with its gradient summed in fixed point."""
    ranks = 1 if placement_of(parameter).split else tp_size
    return cast(Tensor, _SeparateUse.apply(parameter, parameter.detach().expand(shape), (), ranks))


def shared_parameters(layers: Iterable[nn.Module]) -> set[Tensor]:
    """Those that several of `layers` hold, apart from the ones that matmuls add to in place."""
    holders = Counter(parameter for layer in layers for parameter in layer.parameters())
    return {
        p for p, count in holders.items() if count > 1 and not placement_of(p).cast_to_compute_dtype
    }


def held_parameters(owners: Iterable[nn.Module]) -> list[Held]:
    """The parameters of `owners` and their submodules, or what is `substituted` for them."""
    return [
        (module, name, getattr(module, name))
        for owner in owners
        for module in owner.modules()
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


@contextlib.contextmanager
def substituted(substitutes: Sequence[Held]) -> Iterator[None]:
    """Inside, each module's attribute is its substitute rather than its parameter."""
    earlier = [vars(module).get(name) for module, name, _ in substitutes]
    for module, name, tensor in substitutes:
        vars(module)[name] = tensor  # an instance attribute hides the registered parameter
    try:
        yield
    finally:
        for (module, name, _), outer in zip(substitutes, earlier, strict=True):
            del vars(module)[name]
            if outer is not None:
                vars(module)[name] = outer


class _SeparateUse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parameter: Tensor, values: Tensor, index: tuple[slice, ...], ranks: int
    ) -> Tensor:
        """`values` are `parameter[index]`, or a broadcast of it."""
        ctx.parameter, ctx.index, ctx.ranks = parameter, index, ranks
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        whole = getattr(ctx.parameter, "main_grad", None)
        if not isinstance(whole, IntegerAccumulator):  # `task=plan` traces layers without buckets
            returned = grad.new_zeros(ctx.parameter.shape)
            returned[ctx.index] = grad.sum_to_size(returned[ctx.index].shape)
            return returned, None, None, None
        accumulator = IntegerAccumulator(whole.total[ctx.index], whole.format)
        if grad.shape == accumulator.total.shape:
            accumulator.add_(grad)
        else:
            accumulator.add_broadcast_(grad, ctx.ranks)
        return None, None, None, None
