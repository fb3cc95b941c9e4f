"""One rank's part of a model: its stages, and their rows of the placement table (`shards`).

A parameter has copies along three axes: data-parallel replicas, tp ranks that don't split it, and
stages that tie it. `Model` keeps them equal. After backward, `finish_gradients` sums the gradient
over all three. After a load, `broadcast_weights` overwrites them with the one that was read.
Only one copy is saved, so `check_gradient_copies` and `check_weight_copies` end a run whose copies
drift apart. They sync with the host, and all ranks must call them.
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
from runner.errors import RunError
from runner.nn.layer import layers_in
from runner.pipeline.compiler import prepare_compiler
from runner.pipeline.stage import Stage

# Relative to a tensor's norm. GPUs may each sum in an order of their own: some kernels use atomics,
# and each rank tunes its compiled ones.
CPU_TOLERANCE, GPU_TOLERANCE = 1e-6, 2e-2
SAMPLE_SIZE = 1 << 14  # about this many elements of a larger tensor are compared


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
        self.mesh.numerics.start_compiling()
        if not self.mesh.numerics.layout_invariant:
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


def check_gradient_copies(model: Model) -> None:
    """Between backward and the update. Adam's first update is a sign, and may hide a difference."""
    _check(model, {shard: shard.grad for shard in model.trainable}, "get different gradients")


def check_weight_copies(model: Model) -> None:
    _check(model, {shard: shard.value for shard in model.trainable}, "have drifted apart")


@torch.no_grad()
def _check(model: Model, tensors: Mapping[Shard, Tensor], problem: str) -> None:
    if model.mesh.world.size == 1:
        return
    mine = {shard: _sample(tensor) for shard, tensor in tensors.items()}
    counted = {shard: sample.clone() for shard, sample in mine.items()}
    model.broadcast({shard: [sample] for shard, sample in counted.items()})
    tolerance = CPU_TOLERANCE if model.mesh.device.type == "cpu" else GPU_TOLERANCE
    differing = [
        (shard.name, shard.tp_replicas.size > 1 and not shard.placement.grad_needs_tp_reduce)
        for shard in mine
        if (mine[shard] - counted[shard]).norm() > tolerance * counted[shard].norm()
    ]
    found = dict(model.mesh.host.all_gather_items(differing))
    if not found:
        return
    (name, may_be_partial), *others = found.items()
    more = f", as do those of {len(others)} more, up to {others[-1][0]}" if others else ""
    advice = (
        "If it is applied to each tp rank's own features, its gradient needs an all-reduce: "
        "declare it with api.parameter(..., partial=True). Otherwise look"
        if may_be_partial
        else "Look"
    )
    raise RunError(
        f"the ranks' copies of {name} {problem}{more}. {advice} for a layer, an optimizer or a "
        "callback that does something else on each rank, such as drawing random numbers"
    )


def _sample(tensor: Tensor) -> Tensor:
    stride = tensor.numel() // SAMPLE_SIZE | 1  # odd, so that it doesn't stay in a few columns
    return tensor.flatten()[::stride].to(torch.float64, copy=True)
