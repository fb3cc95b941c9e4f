"""Who this rank is, and whom it talks to."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from runner.config.schema import ParallelConfig
from runner.parallel.shared_memory import SharedSums
from runner.parallel.spans import span

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Ranks that communicate. In a group of one, every collective returns at once."""

    ranks: tuple[int, ...] = (0,)
    rank: int = 0  # this process's place in `ranks`
    handle: dist.ProcessGroup | None = None
    shared: SharedSums | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def process_group(self) -> dist.ProcessGroup:
        assert self.handle is not None, "this group isn't connected"
        return self.handle

    def share(self, length: int) -> range:
        """This rank's part of `length` items. Parts differ by one item at most."""
        return range(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the group."""
        if self.size > 1:
            wait(self.start_sum_(tensor))
        return tensor

    def start_sum_(self, tensor: Tensor) -> list[dist.Work]:
        """Start `sum_` in the background. The result is there after `wait`."""
        if self.size == 1:
            return []
        with span("all_reduce", "communication"):
            if self.shared is not None and self.shared.takes(tensor):
                self.shared.start_sum_(tensor)
                return [cast(dist.Work, self.shared)]  # it has the `wait` of one
            return [dist.all_reduce(tensor, group=self.process_group, async_op=True)]

    def start_broadcast_(self, tensor: Tensor, source: int) -> list[dist.Work]:
        """Start overwriting `tensor` with that of the group's rank `source`."""
        if self.size == 1:
            return []
        with span("broadcast", "communication"):
            return [dist.broadcast(tensor, self.ranks[source], self.process_group, async_op=True)]

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's `tensor`, on every rank."""
        if self.size == 1:
            return [tensor]
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in self.ranks]
        with span("all_gather", "communication"):
            dist.all_gather(parts, tensor, group=self.process_group)
        return parts

    def start_sum_scatter(self, tensor: Tensor, dim: int) -> tuple[Tensor, list[dist.Work]]:
        """Start summing `tensor` over the group, keeping only this rank's part along `dim`."""
        if self.size == 1:
            return tensor, []
        parts = [part.contiguous() for part in tensor.chunk(self.size, dim)]
        mine = torch.empty_like(parts[0])
        with span("reduce_scatter", "communication"):
            return mine, [dist.reduce_scatter(mine, parts, group=self.process_group, async_op=True)]

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values


def wait(works: Iterable[dist.Work]) -> None:
    with span("wait", "communication"):
        for work in works:
            work.wait()


class Mesh:
    """One rank's view of the layout. Ranks are ordered tp fastest, then dp, then pp.

    Unless `connected`, the groups have their members but can't communicate, which is enough to
    build any rank of any layout on the meta device.
    """

    def __init__(
        self,
        layout: ParallelConfig,
        rank: int = 0,
        device: torch.device | str = "cpu",
        connected: bool = False,
    ) -> None:
        self.layout, self.rank, self.device = layout, rank, torch.device(device)
        self._connected = connected
        self._split = functools.cache(self._new_group)
        tp, dp, pp, ep = layout.tp, layout.dp, layout.pp, layout.ep
        self.world = self._along(1, layout.world_size)
        self.tp = self._along(1, tp)
        if self.tp.handle is not None and self.device.type == "cpu":
            self.tp = replace(self.tp, shared=SharedSums.connect(self.tp.handle))
        self.dp = self._along(tp, dp)
        self.pp = self._along(tp * dp, pp)
        # Never the same group as `dp`, whose calls may start in another order than the experts'.
        self.ep = self._new_group(self._lines(tp, ep))
        self.expert_dp = self.dp if ep == 1 else self._along(tp * ep, dp // ep)  # same experts
        # For small values that live on the host, so that they never make a GPU wait.
        self.host = self.side_channel()
        self.sequence_parallel = layout.sequence_parallel and tp > 1

    @property
    def speaks_for_replica(self) -> bool:
        """True on one of the ranks that know a data-parallel replica's loss."""
        return self.tp.rank == 0 and self.pp.rank == self.pp.size - 1

    def side_channel(self) -> Group:
        """A new group of all ranks for host data, as each thread needs. All ranks must call it."""
        backend = "gloo" if self.device.type == "cuda" else None
        return self._new_group(self._lines(1, self.layout.world_size), backend)

    def across_stages(self, pp_ranks: Iterable[int]) -> Group:
        """This rank's peers at `pp_ranks` of the pipeline. All ranks must call it."""
        width, chosen = self.layout.tp * self.layout.dp, sorted(pp_ranks)
        return self._split(tuple(tuple(i + width * p for p in chosen) for i in range(width)))

    def _along(self, stride: int, size: int) -> Group:
        return self._split(self._lines(stride, size))

    def _lines(self, stride: int, size: int) -> tuple[tuple[int, ...], ...]:
        firsts = (r for r in range(self.layout.world_size) if r // stride % size == 0)
        return tuple(tuple(range(r, r + stride * size, stride)) for r in firsts)

    def _new_group(self, groups: tuple[tuple[int, ...], ...], backend: str | None = None) -> Group:
        mine = Group((self.rank,))
        for ranks in groups:
            handle = None
            if self._connected and len(ranks) > 1:
                timeout = timedelta(seconds=self.layout.timeout_s)
                handle = dist.new_group(list(ranks), timeout, backend)
            if self.rank in ranks:
                mine = Group(ranks, ranks.index(self.rank), handle)
        return mine
