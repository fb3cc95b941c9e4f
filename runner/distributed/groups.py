"""This rank's process groups, as in Megatron's `parallel_state`, and the collectives on them.

With tp=2 and pp=2, rank 1 has `tp.ranks == (0, 1)` and `pp.ranks == (1, 3)`. An axis of size 1 is a
group too, whose collectives do nothing, so no caller needs a case for a single process.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from runner.config.parallel import ParallelConfig
from runner.distributed.shared_memory import IntegerAllReduce, SharedMemoryAllReduce
from runner.distributed.spans import span

T = TypeVar("T")
# PyTorch 2.13 renamed these.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
RankGroups = tuple[tuple[int, ...], ...]  # groups of ranks, of which each rank is in at most one
# Runs the set-up of a communicator, given its name and its ranks, and raises if that hangs.
Deadline = Callable[[str, Sequence[int], Callable[[], Any]], Any]


@dataclass(frozen=True)
class Group:
    """A process group. In a group of one rank, every collective is a no-op."""

    ranks: tuple[int, ...] = (0,)
    rank: int = 0  # this process's index in `ranks`
    handle: dist.ProcessGroup | None = None
    shared: SharedMemoryAllReduce | None = None
    nccl: bool = False  # if not, gloo, which can't send, receive or all-to-all GPU tensors

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def process_group(self) -> dist.ProcessGroup:
        assert self.handle is not None, "this group isn't connected"
        return self.handle

    @functools.cached_property
    def _shared_for_integers(self) -> SharedMemoryAllReduce | None:
        """Few runs need it, so the ranks connect at its first use."""
        return SharedMemoryAllReduce.connect(self.process_group)

    def share(self, length: int) -> range:
        """This rank's part of `length` items. Parts differ by one item at most."""
        return range(length * self.rank // self.size, length * (self.rank + 1) // self.size)

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the group."""
        if self.size > 1:
            wait(self.start_all_reduce_(tensor))
        return tensor

    def start_all_reduce_(self, tensor: Tensor) -> list[dist.Work]:
        """Start `all_reduce_` in the background. The result is there after `wait`."""
        if self.size == 1:
            return []
        with _starting("all_reduce"):
            if self.shared is not None and self.shared.takes(tensor):
                self.shared.start_all_reduce_(tensor)
                return [cast(dist.Work, self.shared)]  # it has a `wait`, like `dist.Work`
            if IntegerAllReduce.takes(tensor) and (shared := self._shared_for_integers):
                return [cast(dist.Work, IntegerAllReduce(tensor, shared))]
            return [dist.all_reduce(tensor, group=self.process_group, async_op=True)]

    def start_broadcast_(self, tensor: Tensor, source: int) -> list[dist.Work]:
        """Start overwriting `tensor` with that of the group's rank `source`."""
        if self.size == 1:
            return []
        with _starting("broadcast"):
            return [dist.broadcast(tensor, self.ranks[source], self.process_group, async_op=True)]

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        """Overwrite `tensor` with that of the group's rank `source`."""
        if self.size > 1 and tensor.numel():
            wait(self.start_broadcast_(dense := tensor.contiguous(), source))
            tensor.copy_(dense)

    def all_gather_stacked(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, [ranks, ...], received straight into one tensor."""
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.size, *tensor.shape)
        wait(self.start_all_gather_into(stacked, tensor.contiguous()))
        return stacked

    def start_all_gather_into(self, whole: Tensor, part: Tensor) -> list[dist.Work]:
        """Start all-gathering `part` into `whole`, of which it may be a view."""
        with _starting("all_gather"):
            return [all_gather_single(whole.view(-1), part.view(-1), self.process_group, True)]

    def start_reduce_scatter_into(self, part: Tensor, whole: Tensor) -> list[dist.Work]:
        """Start reduce-scattering `whole` into `part`, which may be a view of it."""
        flat = part.view(-1), whole.view(-1)
        with _starting("reduce_scatter"):
            return [reduce_scatter_single(*flat, group=self.process_group, async_op=True)]

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[i]` of `rows` to rank i, and return the `received[i]` rows from each."""
        outgoing = rows.contiguous() if self.nccl or not rows.is_cuda else rows.cpu()
        arrived = outgoing.new_empty(sum(received), *rows.shape[1:])
        with span("all_to_all", "communication"):
            wait([dist.all_to_all_single(arrived, outgoing, received, sent, self.handle, True)])
        return arrived.to(rows.device)

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with network_errors():
                dist.all_gather_object(values, value, group=self.process_group)
        return values

    def all_gather_items(self, items: Iterable[T]) -> list[T]:
        """The `items` of one rank after another, on every rank."""
        return [item for theirs in self.all_gather_object(list(items)) for item in theirs]

    def gather_object(self, value: T) -> list[T]:
        """Every rank's `value` on the group's first rank, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            with network_errors():
                dist.gather_object(value, values or None, self.ranks[0], self.process_group)
        return values


def _starting(collective: str) -> contextlib.AbstractContextManager[None]:
    """Starting a collective takes the host's time, but none of a GPU's."""
    return span(collective, "communication", timed_on_gpu=False)


def wait(works: Sequence[dist.Work], *, timed_on_gpu: bool = True) -> None:
    if works:
        with span("wait", "communication", timed_on_gpu=timed_on_gpu), network_errors():
            for work in works:
                work.wait()


@contextlib.contextmanager
def network_errors() -> Iterator[None]:
    """gloo raises a plain RuntimeError for a time-out or a lost peer. Give it NCCL's base type."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise dist.DistNetworkError(str(error)) from error


class ProcessGroups:
    """One rank's view of the layout. `ParallelConfig.axes` gives the order of the ranks.

    Unless `connected`, the groups have their members but can't communicate, which is enough to
    build any rank of any layout on the meta device.
    """

    _by_name: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()

    def __init__(
        self,
        layout: ParallelConfig,
        rank: int = 0,
        device: torch.device | str = "cpu",
        connected: bool = False,
        *,
        nccl: bool = False,
        deadline: Deadline = lambda name, ranks, connect: connect(),
    ) -> None:
        self.layout, self.rank, self.device = layout, rank, torch.device(device)
        # How many the ranks have in all. `init_distributed` lowers it if they share them.
        self.gpus = layout.world_size if self.device.type == "cuda" else 0
        self._connected, self._nccl, self._deadline = connected, nccl, deadline
        self._splits: dict[tuple[int, bool], tuple[Group, Group]] = {}
        self._groups: dict[RankGroups, Group] = {}
        self._host_groups: dict[RankGroups, Group] = {}
        self.tp = self._group("tp", layout.groups_along("tp"))
        if self.tp.handle is not None and self.device.type == "cpu":
            self.tp = replace(self.tp, shared=SharedMemoryAllReduce.connect(self.tp.handle))
        self.dp = self._group("dp", layout.groups_along("dp"))  # these split the batch
        self.pp = self._group("pp", layout.groups_along("pp"))
        # Never the same communicators as the replicas', whose calls may start in another order.
        self.cp = self._new_group("cp", layout.groups_along("cp"), nccl)
        self.ep = self._new_group("ep", layout.groups_along("ep"), nccl)
        # The ranks that hold the same weights, and so reduce their gradients.
        self.replicas = self._group("dp × cp", layout.groups_along("cp", "dp"))
        self.world = self._group("world", layout.groups_along(*layout.axes))
        # For small values that live on the host, so that they never cause a GPU sync.
        self.host = self.new_host_group()
        self.sequence_parallel = layout.sequence_parallel and layout.tp > 1
        self._take_name()

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a layer runs on the same ranks."""
        return self

    @classmethod
    def named(cls, name: str) -> Self:
        """For custom operators, which take no Python objects and are given `name` instead."""
        return cast(Self, cls._by_name[name])

    @property
    def is_loss_rank(self) -> bool:
        """True on the rank that reports a dp rank's loss: the first of the last pipeline rank."""
        return self.tp.rank == self.cp.rank == 0 and self.pp.rank == self.pp.size - 1

    @contextlib.contextmanager
    def whole_sequences(self) -> Iterator[None]:
        """Suspend sequence parallelism, for a pass whose sequences can't be split."""
        before, self.sequence_parallel = self.sequence_parallel, False
        try:
            yield
        finally:
            self.sequence_parallel = before

    def gather_scalars(self, values: Mapping[str, Tensor | float]) -> dict[str, Tensor]:
        """All-gather named scalars. Each becomes a float64 host vector, indexed by rank.

        They are gathered rather than reduced: each may then be combined in its own way, a NaN
        can't get lost, and there is only one host sync.
        """
        on_host = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        on_device = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        # Over gloo, an all-gather is a ring of TCP hops through every rank, with the GPUs idle.
        group, device = (self.world, self.device) if self.world.nccl else (self.host, "cpu")
        numbers = torch.tensor(list(on_host.values()), dtype=torch.float64)
        scalars = dict(zip(on_host, numbers.to(device, non_blocking=True), strict=True))
        if on_device:
            numbers = torch.stack([value.double() for value in on_device.values()])
            scalars |= zip(on_device, numbers.to(device), strict=True)
        # Sorted by name, since what is a tensor on one rank may be a plain zero on another.
        names = sorted(values)
        table = group.all_gather_stacked(torch.stack([scalars[name] for name in names])).cpu()
        return dict(zip(names, table.T.contiguous(), strict=True))

    def new_host_group(self) -> Group:
        """A new gloo group of all ranks; each thread needs its own. All ranks must call it."""
        return self._new_group("host", (self.world.ranks,), nccl=False)

    def host_along(self, *axes: str) -> Group:
        """A gloo group of the ranks that differ only along `axes`. All must make the first call."""
        groups = tuple(sorted(self.layout.groups_along(*axes)))
        if len(groups) == 1:
            return self.host
        if groups not in self._host_groups:
            self._host_groups[groups] = self._new_group("host", groups, nccl=False)
        return self._host_groups[groups]

    def split_replicas(self, size: int, *, experts: bool) -> tuple[Group, Group]:
        """Split the replicas into shard groups of `size`, as in HSDP. All ranks must call it.

        Returns this rank's shard group, and its replica group (the same index in each shard group).
        """
        if (size, experts) not in self._splits:
            groups = self.layout.groups_along("cp", "expert_dp" if experts else "dp")
            runs = tuple(
                members[i : i + size] for members in groups for i in range(0, len(members), size)
            )
            peers = tuple(members[i::size] for members in groups for i in range(size))
            self._splits[size, experts] = self._group("shard", runs), self._group("replica", peers)
        return self._splits[size, experts]

    def split_tp(self, size: int) -> Group:
        """This rank's run of `size` consecutive tp ranks. All ranks must make the first call."""
        groups = self.layout.groups_along("tp")
        runs = (members[i : i + size] for members in groups for i in range(0, len(members), size))
        return self._group("key-value replicas", tuple(runs))

    def across_stages(self, pp_ranks: Iterable[int]) -> Group:
        """This rank's peers at `pp_ranks` of the pipeline. All ranks must call it."""
        chosen = sorted(pp_ranks)
        groups = tuple(
            tuple(members[p] for p in chosen) for members in self.layout.groups_along("pp")
        )
        return self._group("tied weights", groups)

    def _take_name(self) -> None:
        """The name is in each compiled graph, and so in its key in the compile cache. So it is the
        same in every launch, and has all that decides the shapes of an operator's results."""
        shapes = f"tp={self.tp.size} sp={self.sequence_parallel} cp={self.cp.rank}/{self.cp.size}"
        names = (f"{self.device.type} {shapes} #{number}" for number in itertools.count())
        self.name = next(name for name in names if name not in self._by_name)
        self._by_name[self.name] = self

    def _group(self, name: str, groups: RankGroups) -> Group:
        """Axes with the same ranks share one communicator."""
        if (groups := tuple(sorted(groups))) not in self._groups:
            self._groups[groups] = self._new_group(name, groups, self._nccl)
        return self._groups[groups]

    def _new_group(self, name: str, groups: RankGroups, nccl: bool) -> Group:
        ranks = next((members for members in groups if self.rank in members), (self.rank,))
        group = Group(ranks, ranks.index(self.rank), nccl=nccl)
        if not self._connected or len(groups[0]) == 1:
            return group
        connect = functools.partial(self._connect, groups, group, name)
        return cast(Group, self._deadline(name, ranks, connect))

    def _connect(self, groups: RankGroups, group: Group, name: str) -> Group:
        """Create the communicator and use it once, as NCCL connects only at the first use."""
        timeout, backend = (
            timedelta(seconds=self.layout.timeout_s),
            "gloo" if self._nccl and not group.nccl else None,
        )
        for members in groups:  # PyTorch wants every rank to create every group
            handle = dist.new_group(list(members), timeout, backend)
            if members == group.ranks:
                group = replace(group, handle=handle)
        if group.nccl and group.size > 1:
            probe = group.all_reduce_(torch.ones(1, device=self.device))
            for step in (1, -1) if name == "pp" else ():  # p2p pairs connect separately
                to, source = (group.ranks[(group.rank + s) % group.size] for s in (step, -step))
                send = dist.P2POp(dist.isend, probe.clone(), to, group.handle)
                receive = dist.P2POp(dist.irecv, probe, source, group.handle)
                wait(dist.batch_isend_irecv([send, receive]))
            if name == "ep":
                group.all_to_all(probe.repeat(group.size), [1] * group.size, [1] * group.size)
            probe.item()
        return group
