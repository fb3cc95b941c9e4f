"""One rank's part of a model: its stages, and their rows of the placement table (`shards`).

A parameter has copies along three axes: data-parallel replicas, tp ranks that don't split it, and
stages that tie it. `Model` keeps them equal. After backward, `finish_gradients` sums the gradient
over all three. After a load, `broadcast_weights` overwrites them with the one that was read.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from runner.distributed.data_parallel import DataParallel
from runner.distributed.groups import Group
from runner.distributed.mesh import Mesh
from runner.distributed.placement import Shard
from runner.distributed.spans import span
from runner.nn.layer import layers_in
from runner.pipeline.compiler import prepare_compiler
from runner.pipeline.stage import Stage


class Tie(NamedTuple):
    """A tensor that several stages use."""

    copies: list[Shard]  # this rank's, in the order of its stages
    group: Group  # the ranks that have copies
    source: int  # the rank in `group` that holds the earliest stage's copy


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
        names: Mapping[str, str],
    ) -> None:
        super().__init__(stages)
        self.mesh, self.shards, self.data_parallel = mesh, shards, data_parallel
        self.ties = ties
        self.statistics = statistics  # the names that any stage's layers may record
        self.names = names  # the name of each parameter of any stage, by every path to it
        self.trainable = [shard for shard in shards if shard.trainable]

    def stages(self) -> list[Stage]:
        """The stages without their wrappers."""
        return [stage if isinstance(stage, Stage) else cast(Stage, stage.module) for stage in self]

    def layers(self) -> dict[str, nn.Module]:
        return {
            name: layer
            for s in self.stages()
            for name, layer in zip(s.names, s.layers, strict=True)
        }

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """This rank's shard of each master weight, by its global name. For users' callbacks."""
        return iter({shard.name: shard.value for shard in self.shards}.items())

    def parameters(self) -> Iterator[Tensor]:
        return (value for _, value in self.named_parameters())

    def compile_blocks(self) -> None:
        prepare_compiler()
        for index, stage in enumerate(self.stages()):
            stage.compile_layers(first=index == self.mesh.pp.rank == 0)

    def prepack_weights(self) -> None:
        """Make decoding faster. The weights must not change afterwards."""
        for stage in self.stages():
            for layer in layers_in([stage]):
                layer.prepack(stage.dtype)

    @torch.no_grad()
    def finish_gradients(self) -> None:
        """After the last backward pass, give every copy of a parameter the same, full gradient."""
        self.data_parallel.finish_gradients()
        sequence_parallel = self.mesh.sequence_parallel
        partial: dict[Group, list[Tensor]] = {}
        for shard in self.trainable:
            if shard.placement.grad_needs_tp_reduce or (
                sequence_parallel and not shard.placement.split
            ):
                partial.setdefault(shard.tp_replicas, []).append(shard.accumulator)
        for group, grads in partial.items():
            if group.size > 1 and any(grad.numel() for grad in grads):
                flat = group.all_reduce_(torch.cat([grad.flatten() for grad in grads]))
                for grad, total in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
                    grad.copy_(total.view_as(grad))
        for (first, *others), group, _ in (tie for tie in self.ties if tie.copies[0].trainable):
            for other in others:
                first.accumulator.add_(other.accumulator)
            if first.accumulator.numel():
                group.all_reduce_(first.accumulator)
            for other in others:
                other.accumulator.copy_(first.accumulator)
        self.data_parallel.decode_gradients()

    def broadcast_weights(self) -> None:
        """Overwrite every copy of each weight with the `counted` copy. All ranks must call it."""
        with self.changing_weights(frozen_too=True):
            self.broadcast({shard: [shard.value] for shard in self.shards})
        self.data_parallel.wait_for_weights()

    def broadcast(self, tensors: Mapping[Shard, Sequence[Tensor]]) -> None:
        """Broadcast per-shard `tensors`, such as optimizer state, from each `counted` copy."""
        for shard in (shard for shard in self.shards if shard in tensors):
            for tensor in tensors[shard]:
                shard.replicas.broadcast_(tensor, 0)
                shard.tp_replicas.broadcast_(tensor, 0)
        for (first, *others), group, source in self.ties:
            for index, tensor in enumerate(tensors.get(first, ())):
                group.broadcast_(tensor, source)
                for other in others:
                    tensors[other][index].copy_(tensor)

    @contextlib.contextmanager
    def changing_weights(self, *, frozen_too: bool = False) -> Iterator[None]:
        """Wraps any change to the master weights. On exit, the compute weights are refreshed.

        All ranks enter and leave together.
        """
        self.data_parallel.wait_for_weights()
        yield
        with span("cast_weights", "optimizer"):
            self.data_parallel.refresh_weights(frozen_too=frozen_too)
