"""One rank's part of a model: its stages, and the table of what they hold."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from runner.parallel.data_parallel import DataParallel
from runner.parallel.mesh import Group, Mesh, wait
from runner.parallel.objective import Objective
from runner.parallel.placement import Shard
from runner.parallel.stage import Stage

ALIGNMENT = 64  # elements; kernels are fastest on tensors that start at such a boundary


class Tie(NamedTuple):
    """A tensor that several stages use."""

    copies: list[Shard]  # this rank's, in the order of its stages
    group: Group  # the ranks that have copies
    source: int  # the one among them that has the first stage's


class Model(list[nn.Module]):
    """This rank's stages in order, each in its data-parallel wrapper if it has one."""

    def __init__(
        self,
        stages: Iterable[nn.Module],
        mesh: Mesh,
        shards: list[Shard],
        ties: list[Tie],
        data_parallel: DataParallel,
        statistics: list[str],
        objective: Objective,
    ) -> None:
        super().__init__(stages)
        self.mesh, self.shards, self.data_parallel = mesh, shards, data_parallel
        self.ties = ties
        self.statistics = statistics  # the names that any stage's layers may record
        self.objective = objective
        self.trainable = [shard for shard in shards if shard.trainable]
        self._owned = _pack_by_owner(shards)

    def stages(self) -> list[Stage]:
        """The stages without their wrappers."""
        return [module for stage in self for module in stage.modules() if isinstance(module, Stage)]

    def layers(self) -> dict[str, nn.Module]:
        return {
            name: layer
            for s in self.stages()
            for name, layer in zip(s.names, s.layers, strict=True)
        }

    def compile_blocks(self) -> None:
        """Compile each layer between the embedding and the head. Equal ones share the work."""
        layers = list(self.layers().values())
        first, last = self.mesh.pp.rank == 0, self.mesh.pp.rank == self.mesh.pp.size - 1
        for layer in layers[first : len(layers) - last]:
            layer.compile()

    @torch.no_grad()
    def finish_gradients(self) -> None:
        """After the last backward pass, give every copy of a parameter the same, full gradient."""
        self.data_parallel.finish()
        sequence_parallel = self.mesh.sequence_parallel
        partial = [
            shard.grad
            for shard in self.trainable
            if shard.placement.partial or (sequence_parallel and not shard.placement.split)
        ]
        if partial and self.mesh.tp.size > 1:
            flat = self.mesh.tp.all_reduce_(torch.cat([grad.flatten() for grad in partial]))
            for grad, total in zip(partial, flat.split([g.numel() for g in partial]), strict=True):
                grad.copy_(total.view_as(grad))
        for (first, *others), group, _ in (tie for tie in self.ties if tie.copies[0].trainable):
            for other in others:
                first.grad.add_(other.grad)
            group.all_reduce_(first.grad)
            for other in others:
                other.grad.copy_(first.grad)

    def broadcast_weights(self) -> None:
        """Overwrite every copy of each weight with the counted one. All ranks must call it."""
        self.broadcast({shard: [shard.value] for shard in self.shards})

    def broadcast(self, tensors: Mapping[Shard, Sequence[Tensor]]) -> None:
        """The same for other `tensors` that each copy of a shard has, such as optimizer state."""
        for shard in (shard for shard in self.shards if shard in tensors):
            for tensor in tensors[shard]:
                shard.replicas.broadcast_(tensor, shard.owner or 0)
                if not shard.placement.split:
                    self.mesh.tp.broadcast_(tensor, 0)
        for (first, *others), group, source in self.ties:
            for index, tensor in enumerate(tensors.get(first, ())):
                group.broadcast_(tensor, source)
                for other in others:
                    tensors[other][index].copy_(tensor)

    def broadcast_updates(self) -> None:
        """Under ZeRO, send each parameter from the replica that updates it to the others."""
        wait([w for flat, group, owner in self._owned for w in group.start_broadcast_(flat, owner)])


def _pack_by_owner(shards: list[Shard]) -> list[tuple[Tensor, Group, int]]:
    """Move the weights that each replica updates into one buffer, which one broadcast can send."""
    members: dict[tuple[Group, int], list[Shard]] = defaultdict(list)
    for shard in shards:
        if shard.owner is not None:
            members[shard.replicas, shard.owner].append(shard)
    packed = []
    for (group, owner), owned in members.items():
        sizes = [-(-shard.value.numel() // ALIGNMENT) * ALIGNMENT for shard in owned]
        flat = owned[0].value.new_empty(sum(sizes))
        for shard, room in zip(owned, flat.split(sizes), strict=True):
            shard.value = room[: shard.value.numel()].view_as(shard.value).copy_(shard.value)
            shard.tensor.data = shard.value
        packed.append((flat, group, owner))
    return packed
