"""The data-parallel engines: what each rank holds of the parameters, and how gradients are summed.

`ddp=local` all-reduces a `Bucket` once a step: 8 bytes a parameter. So does `ddp=torch`, where
PyTorch's DDP holds the gradients. ZeRO, and FSDP that stays gathered, use a `ZeroBucket`: 6 bytes a
step in bf16. Otherwise FSDP uses an `FsdpBucket`: 8 bytes a micro-batch.
PyTorch's DDP can only hold floating-point gradients, so with a `Numerics` that has accumulators of
another dtype, `ddp=torch` works as `ddp=local`.

`StageBuckets` overlaps the collectives with compute, layer by layer:

    forward, in layer i    the weights of layer i + 1 are being all-gathered
    backward, in layer i   those of layer i - 1 are, and the gradients of i + 1 are being reduced
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from runner.config.schema import Config
from runner.distributed.buckets import (
    Bucket,
    BucketLayout,
    BucketOptions,
    BucketParam,
    FsdpBucket,
    ZeroBucket,
    group_into_buckets,
)
from runner.distributed.free_memory import all_have_room
from runner.distributed.groups import Group, wait
from runner.distributed.mesh import Mesh
from runner.distributed.placement import LocalStorage
from runner.errors import InputError
from runner.kernels.matmul import DTYPES
from runner.kernels.threads import all_threads

MIB = 1 << 20
# Weights stay gathered only with room for this many times their size, as decoding needs a cache.
GATHERED_HEADROOM = 2

# `weights` holds fp32 weights without gradients, and `inference` only those of the compute dtype.
# `frozen` is `inference` beside a model that trains, and FSDP shards it as it does that one.
ModelUse = Literal["training", "weights", "inference", "frozen"]
BucketPlan = tuple[type[Bucket], BucketLayout, BucketOptions]


class DataParallel:
    """Afterwards each gradient is the sum over the replicas, and not their mean."""

    def __init__(self, config: Config, mesh: Mesh, use: ModelUse) -> None:
        self.config, self.mesh, self.use = config, mesh, use
        ddp, trains = config.ddp, use == "training"
        is_fsdp = ddp.name == "fsdp" and (trains or use == "frozen")
        is_sharded = is_fsdp or (trains and config.optim.zero)
        shard_size = ddp.shard_size if ddp.name == "fsdp" else None
        size = (shard_size or mesh.replicas.size) if is_sharded else 1
        # For dense parameters and for experts: the ranks that split a bucket, and its replicas.
        self._groups = [
            mesh.split_replicas(size, experts=False),
            mesh.split_replicas(max(1, size // math.gcd(size, mesh.ep.size)), experts=True),
        ]
        self._regathers = is_fsdp and not ddp.keep_gathered
        wants_ddp = trains and ddp.name == "torch" and not mesh.numerics.accumulator_dtype
        self._uses_ddp = wants_ddp and size == 1 and mesh.replicas.size > 1
        self.buckets: list[Bucket] = []
        self._versions = 0
        self._stages: dict[nn.Module, StageBuckets] = {}
        self._wrappers: dict[nn.Module, _TorchDdp] = {}

    @property
    def communicates_in_each_pass(self) -> bool:
        """If so, all replicas must take equally many passes. Otherwise they meet only once a step,
        in their last backward passes."""
        return self.mesh.ep.size > 1 or self.gathers_in_each_pass

    @property
    def gathers_in_each_pass(self) -> bool:
        return self._regathers and self._groups[0][0].size > 1

    def plan(self, members: Sequence[BucketParam]) -> list[BucketPlan]:
        """The buckets of one stage. This allocates nothing, and `task=plan` calls it too."""
        elements = (
            0 if self._regathers else self.config.ddp.bucket_mib * MIB / 4 * self.config.parallel.tp
        )
        return [self._plan_bucket(bucket) for bucket in group_into_buckets(members, elements)]

    def wrap(
        self, stage: nn.Module, members: Sequence[BucketParam], layers: int
    ) -> tuple[nn.Module, "StageBuckets", dict[Tensor, LocalStorage]]:
        """Give `stage`'s parameters their memory.

        Returns the stage, in its DDP wrapper if it has one, its buckets, and what this rank owns.
        """
        buckets, storage = [], dict[Tensor, LocalStorage]()
        for kind, layout, options in self.plan(members):
            buckets.append(kind(layout, options))
            storage |= buckets[-1].adopt_parameters()
        self.buckets += buckets
        self._versions = self._cast_versions()
        self._stages[stage] = StageBuckets(buckets, layers)
        if not (for_ddp := [m.tensor for m in members if self._is_left_to_ddp(m)]):
            return stage, self._stages[stage], storage
        wrapper = _TorchDdp(stage, for_ddp, self.mesh.replicas, self.config.ddp.bucket_mib)
        self._wrappers[stage] = wrapper
        return wrapper.module, self._stages[stage], storage

    def zero_gradients(self, loss_scale: float = 1.0) -> None:
        """Begin a step, whose gradients will be about `loss_scale` times the mean loss's."""
        self.mesh.numerics.start_step(loss_scale)
        with all_threads():
            for bucket in self.buckets:
                bucket.zero_gradients()
        for wrapper in self._wrappers.values():
            wrapper.zero_gradients()

    @contextlib.contextmanager
    def backward(self, stage: nn.Module, *, last: bool) -> Iterator[None]:
        """Around one micro-batch's backward pass through `stage`, perhaps the step's `last`."""
        wrapper = self._wrappers.get(stage) if last else None
        with (
            self._stages[stage].backward(last=last),
            wrapper.reducing() if wrapper else contextlib.nullcontext(),
        ):
            yield

    def finish_gradients(self) -> None:
        if self._cast_versions() != self._versions:
            raise InputError(
                "a weight of a parallel layer was changed in place, which its half-precision copy "
                "can't follow; change it in your optimizer, or use precision=fp32"
            )
        self.mesh.numerics.flush_gradients()  # those that came after their bucket was closed
        works = []
        for bucket in reversed(self.buckets):
            bucket.finish_reduce()
            works += bucket.start_replica_reduce()
        wait(works)

    def decode_gradients(self) -> None:
        for bucket in self.buckets:
            bucket.decode_gradients()

    def wait_for_weights(self) -> None:
        for bucket in self.buckets:
            bucket.wait_for_weights()

    @contextlib.contextmanager
    def keeping_weights_gathered(self) -> Iterator[bool]:
        """Around many forward passes, for which FSDP all-gathers only once if all ranks have room.

        All ranks enter together. Yields whether the passes are free of all-gathers.
        """
        buckets = [bucket for bucket in self.buckets if isinstance(bucket, FsdpBucket)]
        if not self.gathers_in_each_pass:
            yield True
            return
        needed = sum(bucket.weights.nbytes for bucket in buckets)
        if not all_have_room(GATHERED_HEADROOM * needed, self.mesh):
            yield False
            return
        for bucket in buckets:
            bucket.stays_gathered = True
            bucket.start_gather()
        try:
            yield True
        finally:
            for bucket in buckets:
                bucket.stays_gathered = False
                bucket.release_weights()

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[None]:
        """Between steps: free the buckets' gradients for a while. Afterwards they are zeros."""
        wholes = (bucket.gradients for bucket in self.buckets if not isinstance(bucket, FsdpBucket))
        freed = [x for x in wholes if x is not None and x.untyped_storage().resizable()]
        for gradients in freed:
            gradients.untyped_storage().resize_(0)
        try:
            yield
        finally:
            for gradients in freed:
                gradients.untyped_storage().resize_(gradients.nbytes)
                gradients.zero_()

    def refresh_weights(self, *, frozen_too: bool) -> None:
        """Cast the master weights, and start ZeRO's all-gathers. Each layer waits for its own."""
        with all_threads():
            for bucket in self.buckets:
                if frozen_too or bucket.parameters[0].requires_grad:
                    bucket.refresh()
        self._versions = self._cast_versions()

    def _cast_versions(self) -> int:
        """Counts the in-place changes to the parameters that are cast to half precision."""
        cast = (b for b in self.buckets if b.options.compute_dtype != b.options.master_dtype)
        return sum(parameter._version for bucket in cast for parameter in bucket.parameters)

    def _is_left_to_ddp(self, member: BucketParam) -> bool:
        """Experts have fewer replicas than other parameters, which DDP would get wrong."""
        return self._uses_ddp and member.tensor.requires_grad and not member.placement.expert

    def _plan_bucket(self, members: tuple[BucketParam, ...]) -> BucketPlan:
        first, ddp = members[0], self.config.ddp
        shards, replicas = self._groups[first.placement.expert]
        if not first.shape:  # a scalar has no rows to split
            shards, replicas = Group((self.mesh.rank,)), self.mesh.replicas
        own = first.tensor.dtype
        is_cast = (
            first.placement.cast_to_compute_dtype and own == torch.float32 and self.use != "weights"
        )
        compute = DTYPES[self.config.precision.name] if is_cast else own
        reduces_in_half = ddp.name == "local" and ddp.reduce_dtype != "fp32"
        reduce_dtype = DTYPES[ddp.reduce_dtype] if reduces_in_half else own
        learns = self.use == "training" and first.tensor.requires_grad
        is_constant = self.use in ("inference", "frozen") or first.placement.frozen_base
        options = BucketOptions(
            shards,
            replicas,
            master_dtype=compute if is_constant else own,
            compute_dtype=compute,
            reduce_dtype=self.mesh.numerics.accumulator_dtype or reduce_dtype,
            has_gradients=learns and not self._is_left_to_ddp(first),
            device=self.mesh.device,
            numerics=self.mesh.numerics,
        )
        kind = Bucket if shards.size == 1 else FsdpBucket if self._regathers else ZeroBucket
        return kind, BucketLayout(members, shards.size), options


class _TorchDdp:
    """PyTorch's DDP around one stage, which all-reduces only in the step's last backward pass.

    The pipeline calls the stage itself. The wrapper's forward would prepare its reducer for the
    next backward pass, which in a pipeline is an earlier micro-batch's.
    """

    def __init__(
        self, stage: nn.Module, parameters: list[Tensor], group: Group, mib: float
    ) -> None:
        # DDP turns a gradient that exists now into a view of its bucket. Otherwise the first step
        # would hold all gradients twice. These zeros take no memory.
        for parameter in parameters:
            parameter.grad = _zeros_like(parameter)
        for_ddp, named = set(parameters), [*stage.named_parameters(), *stage.named_buffers()]
        ignored = [name for name, tensor in named if tensor not in for_ddp]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(stage, ignored)
        self.module = DistributedDataParallel(
            stage,
            process_group=group.process_group,
            bucket_cap_mb_list=[cast(int, mib)],
            gradient_as_bucket_view=True,
            init_sync=False,
        )
        self.module.register_comm_hook(group, _all_reduce_bucket)
        self._accumulators = {p: get_gradient_edge(p).node for p in parameters}
        self._unused: dict[Tensor, Node] = {}  # so far, in the last backward pass
        for parameter, node in self._accumulators.items():
            node.register_hook(functools.partial(self._on_gradient, parameter))

    def zero_gradients(self) -> None:
        torch._foreach_zero_([cast(Tensor, parameter.grad) for parameter in self._accumulators])

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        self.module.reducer.prepare_for_backward([])
        self._unused = dict(self._accumulators)
        yield
        # DDP waits for a gradient of every parameter. Its own `find_unused_parameters` would walk
        # the graph and add an all-reduce in every step.
        if unused := list(self._unused):
            torch.autograd.backward(unused, list(map(_zeros_like, unused)))

    def _on_gradient(self, parameter: Tensor, *_: object) -> None:
        self._unused.pop(parameter, None)


def _zeros_like(parameter: Tensor) -> Tensor:
    return parameter.new_zeros(()).expand_as(parameter)


def _all_reduce_bucket(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A plain sum. DDP's own mean rounds differently in its first step, and so after a resume."""
    gradients = bucket.buffer()

    def reduced(done: torch.futures.Future[Any]) -> Tensor:
        done.value()  # raises if the all-reduce failed
        return gradients

    work = dist.all_reduce(gradients, group=group.process_group, async_op=True)
    return cast("torch.futures.Future[Tensor]", work.get_future().then(reduced))


class StageBuckets:
    """Weights are prefetched one layer ahead. A bucket is reduced when its backward is done.

    The stage calls `before_layer` and `after_layer`. Every rank starts the same collectives in the
    same order, whichever parameters it used.
    """

    def __init__(self, buckets: Sequence[Bucket], layers: int) -> None:
        self.buckets = buckets
        self._used_by: list[list[Bucket]] = [[] for _ in range(layers + 1)]  # [-1] stays empty
        for bucket in buckets:
            for layer in bucket.layout.layers:
                self._used_by[layer].append(bucket)
        learning = (b.layout.layers.start for b in buckets if b.parameters[0].requires_grad)
        self._first_trainable = min(learning, default=layers)
        self._backward_at: int | None = None  # the layer that the running backward pass is in
        self._last = False
        self._reducing: list[Bucket] = []  # under FSDP, those that still hold whole gradients

    def before_layer(self, layer: int, following: int) -> None:
        for bucket in (*self._used_by[layer], *self._used_by[following]):
            bucket.start_gather()
        for bucket in self._used_by[layer]:
            bucket.wait_for_weights()

    def after_layer(self, layer: int, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Returns `outputs`, marked so that the backward pass reports when it reaches the layer."""
        for bucket in self._used_by[layer]:
            if bucket.layout.layers[-1] == layer:
                bucket.release_weights()
        self._finish_reductions()
        if not (learning := [i for i, x in enumerate(outputs) if x.requires_grad]):
            return outputs
        notify = functools.partial(self._backward_reaches, layer)
        marked = dict(
            zip(learning, _Mark.apply(notify, *(outputs[i] for i in learning)), strict=True)
        )
        return tuple(marked.get(i, x) for i, x in enumerate(outputs))

    @contextlib.contextmanager
    def backward(self, *, last: bool) -> Iterator[None]:
        """Around one micro-batch's backward pass, which may be the step's `last`."""
        self._backward_at, self._last = len(self._used_by) - 1, last
        yield
        self._backward_reaches(self._first_trainable)
        for bucket in self._used_by[self._backward_at]:
            self._close_gradients(bucket)
        for bucket in self.buckets:
            bucket.release_weights()
        self._backward_at = None

    def _backward_reaches(self, layer: int) -> None:
        if self._backward_at is None:
            if any(isinstance(bucket, FsdpBucket) for bucket in self.buckets):
                raise RuntimeError("under ddp=fsdp, only the pipeline may run a backward pass")
            return
        while self._backward_at > layer:
            left, entered = self._backward_at, self._backward_at - 1
            done = [b for b in self._used_by[left] if b.layout.layers.start == left]
            self._finish_reductions()  # they overlapped with the layer just finished
            for bucket in done:
                self._close_gradients(bucket)
                bucket.release_weights()
            self.before_layer(entered, entered - 1)
            for bucket in self._used_by[entered]:
                if bucket.layout.layers[-1] == entered:
                    bucket.open_gradients()
            self._backward_at = entered

    def _close_gradients(self, bucket: Bucket) -> None:
        bucket.close_gradients(last=self._last)
        if isinstance(bucket, FsdpBucket):
            self._reducing.append(bucket)

    def _finish_reductions(self) -> None:
        while self._reducing:
            self._reducing.pop().finish_reduce()


class _Mark(torch.autograd.Function):
    """Identity that calls `notify` in backward. Autograd runs the newest node first, so by then
    it has run all nodes of the later layers, and none of the marked one."""

    @staticmethod
    def forward(ctx: Any, notify: Callable[[], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.notify = notify
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)  # not views, so they may be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.notify()
        return None, *grads
