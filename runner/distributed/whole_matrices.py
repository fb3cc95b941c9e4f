"""Applying a function to whole matrices, of which each rank holds only a part.

Each matrix has an owner among the ranks that hold a part of it. The owner receives the other parts
from one data-parallel replica, applies the function and sends each part of the result back. That
replica then broadcasts its results to the others. So no two ranks do the same work.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.groups import network_errors, wait
from runner.distributed.mesh import Mesh
from runner.distributed.placement import Box, Shard, whole, within
from runner.distributed.spans import span

T = TypeVar("T", "_Matrix", "_MatrixSlice")
MatrixFunction = Callable[[Tensor], Tensor]  # from [matrices, rows, columns] to the same shape

# The most that a rank works on at a time, unless one matrix is larger. It bounds temporary memory.
ROUND_ELEMENTS = 1 << 25


def iteration_dtype(compute_dtype: torch.dtype) -> torch.dtype:
    """The dtype of whole matrices. In bf16, a change of 1e-6 moves Muon's result by about 1e-2."""
    return torch.float32 if compute_dtype == torch.float32 else torch.bfloat16


class _MatrixSlice(NamedTuple):
    """A block of one matrix, and who holds it."""

    ranks: tuple[int, ...]  # one for each data-parallel replica
    parameter: int  # its index among those ranks' hidden shards, empty ones included
    expert: int | None  # its index in their stack of experts
    box: Box
    first_copy: bool  # such parts cover the matrix once

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))

    def view(self, tensors: Mapping[int, Tensor]) -> Tensor:
        tensor = tensors[self.parameter]
        return tensor if self.expert is None else tensor[self.expert]


@dataclass(eq=False)
class _Matrix:
    shape: tuple[int, ...]
    parts: list[_MatrixSlice] = field(default_factory=list)
    replica: int = 0  # the data-parallel replica whose ranks exchange it
    owner: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def sources(self) -> list[_MatrixSlice]:
        """Parts that cover the matrix once: the owner's own, wherever it has one."""
        own = {part.box: part for part in self.parts if part.ranks[self.replica] == self.owner}
        return [own.get(part.box, part) for part in self.parts if part.first_copy]


@dataclass
class _Routes:
    """One rank's share in moving parts between their holders and their owners, by peer."""

    held: dict[int, list[_MatrixSlice]] = field(default_factory=dict)
    owned: dict[int, list[tuple[_Matrix, Box]]] = field(default_factory=dict)

    def add(self, matrix: _Matrix, parts: Iterable[_MatrixSlice], rank: int) -> None:
        for part in parts:
            if (holder := part.ranks[matrix.replica]) == rank:
                self.held.setdefault(matrix.owner, []).append(part)
            if matrix.owner == rank:
                self.owned.setdefault(holder, []).append((matrix, part.box))

    def held_views(self, tensors: Mapping[int, Tensor]) -> dict[int, list[Tensor]]:
        return {peer: [part.view(tensors) for part in parts] for peer, parts in self.held.items()}

    def owned_views(self, wholes: Mapping[_Matrix, Tensor]) -> dict[int, list[Tensor]]:
        return {
            peer: [wholes[matrix][within(box, whole(matrix.shape))] for matrix, box in blocks]
            for peer, blocks in self.owned.items()
        }


@dataclass
class _Round:
    batches: dict[object, list[_Matrix]] = field(default_factory=dict)  # that this rank owns
    gather: _Routes = field(default_factory=_Routes)
    scatter: _Routes = field(default_factory=_Routes)


class WholeMatrices:
    """Shows an optimizer the whole of each hidden matrix. All ranks must create it together.

    Unless `batched`, the function gets one matrix at a time, so its bits can't depend on which
    other matrices the rank owns.
    """

    def __init__(
        self, shards: Iterable[Shard], mesh: Mesh, dtype: torch.dtype, *, batched: bool = True
    ) -> None:
        # Numbered before the empty ones are dropped. Experts are sharded over other ranks than
        # dense weights, so two replicas of one shard may differ in which others are empty.
        hidden = enumerate(shard for shard in shards if shard.placement.hidden)
        self._shards = {index: shard for index, shard in hidden if shard.value.numel()}
        self.parameters = [shard.value for shard in self._shards.values()]
        self.mesh, self.dtype = mesh, dtype
        matrices = _assign_owners(_find_matrices(self._shards, mesh))
        self.count = len(matrices)  # in the whole model
        self._rounds = _plan_rounds(matrices, mesh.rank, batched=batched)
        self._broadcasts = list(self._plan_broadcasts(matrices))

    @torch.no_grad()
    def map_(self, function: MatrixFunction, tensors: Sequence[Tensor]) -> None:
        """Replace `tensors`, which are shaped like `parameters`, by their parts of the result.

        `function` gets whole matrices of one shape, [matrices, rows, columns] in `dtype`.
        """
        if [tensor.shape for tensor in tensors] != [p.shape for p in self.parameters]:
            raise ValueError("map_ needs one tensor for each of `parameters`, in the same shape")
        by_index = dict(zip(self._shards, tensors, strict=True))
        for round_ in self._rounds:
            self._run_round(round_, function, by_index)
        for source, parts in self._broadcasts:
            replicas = self._shards[parts[0].parameter].replicas
            views, is_source = [part.view(by_index) for part in parts], replicas.rank == source
            flat = self._pack(views) if is_source else self._buffer(views)
            wait(replicas.start_broadcast_(flat, source))
            if not is_source:
                _unpack(flat, views)

    def _run_round(
        self, round_: _Round, function: MatrixFunction, tensors: Mapping[int, Tensor]
    ) -> None:
        stacks = [
            (batch, self.parameters[0].new_empty(len(batch), *batch[0].shape, dtype=self.dtype))
            for batch in round_.batches.values()
        ]
        wholes = {m: view for batch, stack in stacks for m, view in zip(batch, stack, strict=True)}
        self._exchange(round_.gather.held_views(tensors), round_.gather.owned_views(wholes))
        for _, stack in stacks:
            stack.copy_(function(stack).view_as(stack))
        self._exchange(round_.scatter.owned_views(wholes), round_.scatter.held_views(tensors))

    def _exchange(self, sent: dict[int, list[Tensor]], received: dict[int, list[Tensor]]) -> None:
        """Copy what each rank has `sent` to a peer into what that peer has `received` from it."""
        world = self.mesh.world
        if own := sent.pop(world.rank, None):
            torch._foreach_copy_(received.pop(world.rank), own)
        if not sent and not received:
            return
        wire = self.mesh.device if world.nccl else "cpu"  # gloo sends only CPU tensors
        outgoing = {peer: self._pack(views).to(wire) for peer, views in sent.items()}
        incoming = {peer: self._buffer(views, wire) for peer, views in received.items()}
        operations = [
            dist.P2POp(operation, flat, peer, world.process_group)
            for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, flat in messages.items()
        ]
        with span("send_recv", "communication"), network_errors():
            wait(dist.batch_isend_irecv(operations))
        for peer, flat in incoming.items():
            _unpack(flat.to(self.mesh.device), received[peer])

    def _buffer(self, views: list[Tensor], device: torch.device | str | None = None) -> Tensor:
        size = sum(view.numel() for view in views)
        return views[0].new_empty(size, dtype=self.dtype, device=device)

    def _pack(self, views: list[Tensor]) -> Tensor:
        flat = self._buffer(views)
        torch._foreach_copy_(_split_like(flat, views), views)
        return flat

    def _plan_broadcasts(
        self, matrices: Iterable[_Matrix]
    ) -> Iterator[tuple[int, list[_MatrixSlice]]]:
        """Each broadcast's source replica and parts, in an order on which the replicas agree."""
        by_source = defaultdict(list)
        for matrix in matrices:
            for part in matrix.parts:
                if len(part.ranks) > 1 and self.mesh.rank in part.ranks:
                    by_source[part.ranks, matrix.replica].append(part)
        for (_, source), parts in sorted(by_source.items()):
            for chunk in _chunks(parts):
                yield source, chunk


def _find_matrices(shards: Mapping[int, Shard], mesh: Mesh) -> list[_Matrix]:
    """All matrices of the model, each expert's apart, with every rank's parts of them."""
    mine = [
        (shard.name, shard.placement.shape, shard.replicas.ranks, i, shard.box, shard.first_copy)
        for i, shard in shards.items()
        if shard.replicas.rank == 0
    ]
    matrices: dict[tuple[str, int], _Matrix] = {}
    for name, shape, ranks, index, box, first_copy in mesh.host.all_gather_items(mine):
        stacked = len(shape) == 3
        for local, expert in enumerate(box[0] if stacked else [0]):
            part = _MatrixSlice(ranks, index, local if stacked else None, box[-2:], first_copy)
            matrices.setdefault((name, expert), _Matrix(shape[-2:])).parts.append(part)
    return list(matrices.values())


def _assign_owners(matrices: Iterable[_Matrix]) -> list[_Matrix]:
    """Give the costliest matrix first to its least busy holder, or else to the largest part's."""

    def cost(matrix: _Matrix) -> int:
        return matrix.size * min(matrix.shape)

    ordered = sorted(matrices, key=lambda matrix: (cost(matrix), matrix.shape), reverse=True)
    load = Counter[int]()
    for matrix in ordered:
        _, _, matrix.replica, matrix.owner = min(
            (load[rank], -size, replica, rank)
            for size, ranks in ((part.size, part.ranks) for part in matrix.parts)
            for replica, rank in enumerate(ranks)
        )
        load[matrix.owner] += cost(matrix)
    return ordered


def _plan_rounds(matrices: Iterable[_Matrix], rank: int, *, batched: bool) -> list[_Round]:
    """In round i every owner works on its i-th chunk of matrices."""
    by_owner = defaultdict(list)
    for matrix in matrices:
        by_owner[matrix.owner].append(matrix)
    rounds: dict[int, _Round] = defaultdict(_Round)
    for owner, owned in by_owner.items():
        for index, chunk in enumerate(_chunks(owned)):
            round_ = rounds[index]
            for matrix in chunk:
                round_.gather.add(matrix, matrix.sources(), rank)
                round_.scatter.add(matrix, matrix.parts, rank)
                if owner == rank:
                    batch = matrix.shape if batched else matrix
                    round_.batches.setdefault(batch, []).append(matrix)
    return list(rounds.values())


def _chunks(items: Iterable[T]) -> list[list[T]]:
    chunks: list[list[T]] = []
    room = 0
    for item in items:
        if item.size > room:
            chunks.append([])
            room = ROUND_ELEMENTS
        chunks[-1].append(item)
        room -= item.size
    return chunks


def _split_like(flat: Tensor, views: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([view.numel() for view in views])
    return [piece.view_as(view) for piece, view in zip(pieces, views, strict=True)]


def _unpack(flat: Tensor, views: list[Tensor]) -> None:
    torch._foreach_copy_(views, _split_like(flat, views))
