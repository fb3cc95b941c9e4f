"""Which parameters share a flat bucket, and which part of each one a rank owns.

A bucket holds parameters whose rows are equally long, one after another, so it is itself a matrix.
ZeRO and FSDP give each rank an equal range of rows. One collective then moves the whole bucket
without copies, and a rank's part of any parameter is still a `Box`, which checkpoints need.
"""

import itertools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from runner.distributed.placement import Box, Placement, placement_of


@dataclass(frozen=True, eq=False)
class Member:
    """One of a stage's parameters."""

    tensor: Tensor
    placement: Placement
    layers: range  # from the first of the stage's layers that uses it to the last
    alone: bool = False  # tied across stages: gets its own bucket, so copies shard alike

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.placement.box))

    @cached_property
    def rows(self) -> int:
        """A stack of experts counts its matrices' rows, and a vector its elements."""
        return math.prod(self.shape[: self.row_dimensions])

    @property
    def row_dimensions(self) -> int:
        return 2 if len(self.shape) > 2 else 1

    @cached_property
    def kind(self) -> tuple[object, ...]:
        """Equal for parameters that can share a bucket. It is the same on every tp rank."""
        p, tensor = self.placement, self.tensor
        return (
            len(p.shape),
            p.shape[1:],
            p.split_dim,
            p.copies,
            p.expert,
            p.matmul,
            tensor.dtype,
            tensor.requires_grad,
        )


@dataclass(frozen=True)
class BucketLayout:
    members: tuple[Member, ...]
    shards: int  # how many ranks split it

    @cached_property
    def starts(self) -> list[int]:
        """Each member's first row, and then the number of rows."""
        return list(itertools.accumulate((member.rows for member in self.members), initial=0))

    @cached_property
    def row_length(self) -> int:
        first = self.members[0]
        return math.prod(first.shape[first.row_dimensions :])

    @cached_property
    def shard_rows(self) -> int:
        """In a stack of experts, a shard is whole matrices or an equal part of one."""
        rows, first = -(-self.starts[-1] // self.shards), self.members[0]
        if first.row_dimensions == 1 or not rows:
            return rows
        height = first.shape[1]
        return next(n for n in itertools.count(rows) if n % height == 0 or height % n == 0)

    @property
    def shard_size(self) -> int:
        return self.shard_rows * self.row_length

    @cached_property
    def layers(self) -> range:
        spans = [member.layers for member in self.members]
        return range(min(span.start for span in spans), max(span.stop for span in spans))

    def view(self, flat: Tensor, index: int) -> Tensor:
        """Member number `index`, in a tensor that holds the whole bucket."""
        start, stop = (row * self.row_length for row in self.starts[index : index + 2])
        return _alias(flat[start:stop].view(self.members[index].shape))

    def shard_view(self, shard: Tensor, index: int, rank: int) -> Tensor:
        """`rank`'s part of member number `index`, in a tensor that holds that rank's shard."""
        rows, box = self._rows(index, rank), self.box(index, rank)
        start = (self.starts[index] + rows.start - rank * self.shard_rows) if rows else 0
        flat = shard[start * self.row_length :][: len(rows) * self.row_length]
        return _alias(flat.view([*map(len, box)]))

    def box(self, index: int, rank: int) -> Box:
        """The indices of that part in the unsharded parameter."""
        member, rows = self.members[index], self._rows(index, rank)
        box = member.placement.box
        if len(rows) == member.rows:
            return box
        if member.row_dimensions == 1 or not rows:
            return box[0][rows.start : rows.stop], *box[1:]
        height = member.shape[1]
        first, top = divmod(rows.start, height)
        return box[0][first : -(-rows.stop // height)], box[1][top : top + len(rows)], *box[2:]

    def _rows(self, index: int, rank: int) -> range:
        start = rank * self.shard_rows - self.starts[index]
        stop = min(start + self.shard_rows, self.members[index].rows)
        return range(max(start, 0), stop) if max(start, 0) < stop else range(0)


def members_of(layers: Iterable[Iterable[Tensor]], tied: Container[Tensor]) -> list[Member]:
    """From the parameters of each of a stage's layers. Other stages have copies of those `tied`."""
    spans: dict[Tensor, range] = {}
    for index, layer in enumerate(layers):
        for tensor in layer:
            spans[tensor] = range(spans[tensor].start if tensor in spans else index, index + 1)
    return [Member(t, placement_of(t), span, t in tied) for t, span in spans.items()]


def group_into_buckets(members: Iterable[Member], elements: float) -> list[tuple[Member, ...]]:
    """A bucket takes whole layers' members until it has `elements`, counted before any tp split.

    So with 0 each layer has its own. The result is in the order in which layers first need them.
    """
    buckets: list[list[Member]] = []
    filling: dict[object, tuple[list[Member], int]] = {}  # by kind, with their elements so far
    for member in members:
        # Compiled kernels need each vector aligned to 16 bytes, so none may follow an odd one.
        is_odd = len(member.shape) == 1 and member.rows % 4
        kind = member if member.alone or is_odd or len(member.layers) > 1 else member.kind
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or (size >= elements and bucket[-1].layers != member.layers):
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(member)
        filling[kind] = bucket, size + math.prod(member.placement.shape)
    return [tuple(bucket) for bucket in buckets]


def _alias(view: Tensor) -> Tensor:
    """The same memory with a version counter of its own, so that autograd doesn't take a change to
    one member for a change to all."""
    return view.data
