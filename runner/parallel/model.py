"""One rank's part of a model: its stages, and the table of what they hold."""

from collections.abc import Iterable

import torch
from torch import nn

from runner.parallel.data_parallel import DataParallel
from runner.parallel.mesh import Group, Mesh, wait
from runner.parallel.placement import Shard


class Model(list[nn.Module]):
    """This rank's stages in order, each in its data-parallel wrapper if it has one."""

    def __init__(
        self,
        stages: Iterable[nn.Module],
        mesh: Mesh,
        shards: list[Shard],
        ties: list[tuple[list[Shard], Group]],
        data_parallel: DataParallel,
        statistics: list[str],
    ) -> None:
        super().__init__(stages)
        self.mesh, self.shards, self.data_parallel = mesh, shards, data_parallel
        self.ties = ties  # for a tied parameter: this rank's copies, and the ranks that have some
        self.statistics = statistics  # the names that any stage's layers may record
        self.trainable = [shard for shard in shards if shard.trainable]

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
            flat = self.mesh.tp.sum_(torch.cat([grad.flatten() for grad in partial]))
            for grad, total in zip(partial, flat.split([g.numel() for g in partial]), strict=True):
                grad.copy_(total.view_as(grad))
        for (first, *others), group in self.ties:
            for other in others:
                first.grad.add_(other.grad)
            group.sum_(first.grad)
            for other in others:
                other.grad.copy_(first.grad)

    def share_updates(self) -> None:
        """Under ZeRO, send each parameter from the replica that updates it to the others."""
        wait([
            work
            for shard in self.shards
            if shard.owner is not None
            for work in shard.replicas.start_broadcast_(shard.value, shard.owner)
        ])  # fmt: skip
