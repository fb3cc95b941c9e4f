"""The three ways to average gradients over the data-parallel ranks, behind one interface."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from runner.config.parallel import DdpConfig
from runner.kernels.precision import DTYPES
from runner.parallel.batch import Batch
from runner.parallel.mesh import Group, Mesh
from runner.parallel.placement import Box, placement_of
from runner.parallel.reducer import Reducer
from runner.parallel.stage import Stage

MIB = 1 << 20


class DataParallel:
    """No wrapper and no averaging, which is all that one data-parallel rank needs.

    Experts have fewer replicas than other parameters, which PyTorch's engines would get wrong in
    silence. So under every engine they are left to our own reducer.
    """

    def __init__(self, config: DdpConfig, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.stages: list[nn.Module] = []
        self.reducers: dict[nn.Module, list[Reducer]] = defaultdict(list)
        self._in_buckets: set[Tensor] = set()

    def wrap(self, stage: Stage, allocate: Callable[[nn.Module], None]) -> nn.Module:
        """Give `stage` its memory by `allocate`, and return the module to call in its place."""
        allocate(stage)
        self.stages.append(stage)
        return stage

    def holding(self, tensor: Tensor) -> tuple[Box, Group]:
        """The part of a parameter that this rank keeps, and the replicas that keep the same."""
        placement = placement_of(tensor)
        return placement.box, self.mesh.expert_replicas if placement.expert else self.mesh.replicas

    def zero_gradients(self) -> None:
        for stage in self.stages:
            for reducer in self.reducers[stage]:
                reducer.zero()
            for parameter in stage.parameters():
                if parameter not in self._in_buckets:
                    self._clear(parameter)

    def forward(self, stage: nn.Module, inputs: tuple[Tensor, ...], batch: Batch) -> Any:
        return stage(inputs, batch)

    @contextlib.contextmanager
    def reducing(self, stage: nn.Module) -> Iterator[None]:
        """Around a stage's last backward pass."""
        for reducer in self.reducers[stage]:
            reducer.before_last_backward()
        yield
        for reducer in self.reducers[stage]:
            reducer.after_last_backward()

    def finish(self) -> None:
        """Wait until each gradient is the mean over the data-parallel ranks."""
        for stage in self.stages:
            for reducer in self.reducers[stage]:
                reducer.finish()

    def release(self) -> None:
        """Drop gathered copies of the parameters, which are about to go stale."""

    def _clear(self, parameter: Tensor) -> None:
        # It may be a view of DDP's bucket, and one made anew each step would fragment the heap.
        if parameter.grad is not None:
            parameter.grad.zero_()

    def _reduce_ourselves(
        self, stage: nn.Module, parameters: Iterable[Tensor], dtype: torch.dtype = torch.float32
    ) -> None:
        learning = [p for p in parameters if p.requires_grad]
        self._in_buckets.update(learning)
        for group, expert in ((self.mesh.replicas, False), (self.mesh.expert_replicas, True)):
            members = [p for p in learning if placement_of(p).expert == expert]
            size = self.config.bucket_mib * MIB
            self.reducers[stage].append(
                Reducer(members, group, self.mesh.replicas.size, size, dtype)
            )


class LocalDataParallel(DataParallel):
    def wrap(self, stage: Stage, allocate: Callable[[nn.Module], None]) -> nn.Module:
        super().wrap(stage, allocate)
        self._reduce_ourselves(stage, stage.parameters(), DTYPES[self.config.reduce_dtype])
        return stage


class TorchDataParallel(DataParallel):
    def __init__(self, config: DdpConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self._accumulators: dict[nn.Module, dict[Tensor, Node]] = {}  # for what DDP reduces
        self._unused: dict[Tensor, Node] = {}  # so far, in the last backward pass

    def wrap(self, stage: Stage, allocate: Callable[[nn.Module], None]) -> nn.Module:
        allocate(stage)
        parameters = dict(stage.named_parameters())
        ours = {
            n: p for n, p in parameters.items() if placement_of(p).expert or not p.requires_grad
        }
        wrapped: nn.Module = stage
        if theirs := [p for name, p in parameters.items() if name not in ours]:
            wrapped = self._wrap_in_ddp(
                stage, theirs, ignored=[*ours, *dict(stage.named_buffers())]
            )
        self.stages.append(wrapped)
        self._reduce_ourselves(wrapped, ours.values())
        return wrapped

    def _wrap_in_ddp(
        self, stage: Stage, parameters: list[nn.Parameter], ignored: list[str]
    ) -> nn.Module:
        # DDP turns a gradient that exists now into a view of its bucket. Otherwise the first step
        # would hold all gradients twice. These zeros take no memory.
        for parameter in parameters:
            parameter.grad = _zeros_like(parameter)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(stage, ignored)
        wrapped = DistributedDataParallel(
            stage,
            process_group=self.mesh.replicas.process_group,
            bucket_cap_mb_list=[cast(int, self.config.bucket_mib)],
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        wrapped.register_comm_hook(self.mesh.replicas, _average_bucket)
        self._accumulators[wrapped] = {p: get_gradient_edge(p).node for p in parameters}
        for tensor, node in self._accumulators[wrapped].items():
            node.register_hook(functools.partial(self._on_gradient, tensor))
        return wrapped

    def _on_gradient(self, parameter: Tensor, *_: object) -> None:
        self._unused.pop(parameter, None)

    def forward(self, stage: nn.Module, inputs: tuple[Tensor, ...], batch: Batch) -> Any:
        # Past the wrapper, which would take the next backward pass for the one to reduce. In a
        # pipeline that is an earlier micro-batch's.
        return (stage.module if isinstance(stage, DistributedDataParallel) else stage)(
            inputs, batch
        )

    @contextlib.contextmanager
    def reducing(self, stage: nn.Module) -> Iterator[None]:
        if isinstance(stage, DistributedDataParallel):
            stage.reducer.prepare_for_backward([])
            self._unused = dict(self._accumulators[stage])
        with super().reducing(stage):
            yield
            # DDP waits for a gradient of every parameter. Its own `find_unused_parameters` would
            # walk the graph and add an all-reduce in every step.
            if unused := list(self._unused):
                torch.autograd.backward(unused, list(map(_zeros_like, unused)))


def _zeros_like(parameter: Tensor) -> Tensor:
    return parameter.new_zeros(()).expand_as(parameter)


def _average_bucket(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Without a hook, DDP rounds differently in its first step, and so after a resume."""
    gradients = bucket.buffer().div_(group.size)

    def reduced(done: torch.futures.Future[Any]) -> Tensor:
        done.value()  # raises if the all-reduce failed
        return gradients

    work = dist.all_reduce(gradients, group=group.process_group, async_op=True)
    return cast("torch.futures.Future[Tensor]", work.get_future().then(reduced))


class FullyShardedDataParallel(DataParallel):
    """Splits each parameter's rows over the ranks, and gathers one layer at a time."""

    def __init__(self, config: DdpConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.units: list[Any] = []

    def wrap(self, stage: Stage, allocate: Callable[[nn.Module], None]) -> nn.Module:
        # These take most of a second to import.
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        device_mesh = DeviceMesh.from_group(self.mesh.replicas.process_group, self.mesh.device.type)
        uses = Counter(p for layer in stage.layers for p in layer.parameters())
        whole = {p for p in uses if self._stays_whole(p)}
        shared = {p for p in uses if uses[p] > 1} - whole
        alone = [layer for layer in stage.layers if shared.isdisjoint(layer.parameters())]
        for unit in [*alone, stage]:  # layers that share a parameter stay with the stage's unit
            allocate(unit)
            keep = self.config.keep_gathered or unit is stage
            fully_shard(
                unit, mesh=device_mesh, reshard_after_forward=not keep, ignored_params=whole
            )
            self.units.append(unit)
        self.stages.append(stage)
        self._reduce_ourselves(stage, [p for p in uses if p in whole])
        return stage

    def holding(self, tensor: Tensor) -> tuple[Box, Group]:
        box, replicas = super().holding(tensor)
        if self._stays_whole(tensor):
            return box, replicas
        height = -(-len(box[0]) // replicas.size)  # FSDP cuts as `torch.chunk` does
        rows = box[0][height * replicas.rank : height * (replicas.rank + 1)]
        return (rows, *box[1:]), Group((self.mesh.rank,))

    def release(self) -> None:
        for unit in self.units:
            unit.reshard()

    def _clear(self, parameter: Tensor) -> None:
        parameter.grad = None

    @staticmethod
    def _stays_whole(tensor: Tensor) -> bool:
        placement = placement_of(tensor)
        has_rows = isinstance(tensor, nn.Parameter) and tensor.dim() > 0
        return not has_rows or placement.expert or placement.always_gathered


def data_parallel(config: DdpConfig, mesh: Mesh) -> DataParallel:
    engines = {
        "torch": TorchDataParallel,
        "local": LocalDataParallel,
        "fsdp": FullyShardedDataParallel,
    }
    return (engines[config.name] if mesh.replicas.size > 1 else DataParallel)(config, mesh)
