"""Flat buckets: the memory of parameters' weights and gradients, and the collectives on it.

A bucket holds parameters whose rows are equally long, one after another, so it is itself a matrix.
ZeRO and FSDP give each rank an equal range of rows. One collective then moves the whole bucket
without copies, and a rank's part of any parameter is still a `Box`, which checkpoints need.
With query [4, h], key [2, h] and value [2, h] on two ranks:

    bucket rows    0 1 2 3   | 4 5 | 6 7
    parameter      query     | key | value
    shard          rank 0    | rank 1

A bucket has `master` weights (its shard, in fp32), `weights` (whole, in the compute dtype) and
`gradients` (whole). `StageBuckets` calls its methods, layer by layer, in this order:

    zero_gradients
    for each micro-batch
        forward    start_gather, wait_for_weights, release_weights
        backward   the same, around open_gradients and close_gradients, which starts reducing
    finish_reduce, and the optimizer's step on `master`
    refresh        casts `master`, and under ZeRO starts the all-gather

`Bucket`, `ZeroBucket` and `FsdpBucket` differ in which of those tensors last, and when they reduce.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.distributed.groups import Group, wait
from runner.distributed.numerics import Numerics
from runner.distributed.placement import Box, LocalStorage, Placement, place, placement_of, within
from runner.errors import InputError
from runner.kernels.host import new_handle
from runner.kernels.matmul import Accumulator, MainGrad


@dataclass(frozen=True, eq=False)
class BucketParam:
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
            p.cast_to_compute_dtype,
            tensor.dtype,
            tensor.requires_grad,
        )


@dataclass(frozen=True)
class BucketLayout:
    members: tuple[BucketParam, ...]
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
        """Parameter number `index`, in a tensor that holds the whole bucket."""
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


def members_of(layers: Iterable[Iterable[Tensor]], tied: Container[Tensor]) -> list[BucketParam]:
    """From the parameters of each of a stage's layers. Other stages have copies of those `tied`."""
    spans: dict[Tensor, range] = {}
    for index, layer in enumerate(layers):
        for tensor in layer:
            spans[tensor] = range(spans[tensor].start if tensor in spans else index, index + 1)
    return [BucketParam(t, placement_of(t), span, t in tied) for t, span in spans.items()]


def group_into_buckets(
    members: Iterable[BucketParam], elements: float
) -> list[tuple[BucketParam, ...]]:
    """A bucket takes whole layers' members until it has `elements`, counted before any tp split.

    So with 0 each layer has its own. The result is in the order in which layers first need them.
    """
    buckets: list[list[BucketParam]] = []
    filling: dict[object, tuple[list[BucketParam], int]] = {}  # by kind, with their elements so far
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


@dataclass(frozen=True)
class BucketOptions:
    shards: Group  # the ranks that split the bucket
    replicas: Group  # the ranks that hold the same shard
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    has_gradients: bool
    device: torch.device
    numerics: Numerics = field(compare=False)  # `task=plan` caches by the other fields

    @property
    def gradient_dtype(self) -> torch.dtype:
        return self.numerics.accumulator_dtype or self.master_dtype


class Bucket:
    """Unsharded. The parameters are the master weights, and their gradients are all-reduced."""

    def __init__(self, layout: BucketLayout, options: BucketOptions) -> None:
        self.layout, self.options = layout, options
        self.parameters = [member.tensor for member in layout.members]
        self.master = self._zeros(layout.shard_size, options.master_dtype)
        self.weights = self._allocate_weights()  # unsharded, in the compute dtype
        self.gradients = self._allocate_gradients() if options.has_gradients else None  # unsharded
        self.gradient_shard = self._own_part(self.gradients)
        self.decoded = self.gradient_shard  # in floating point, for the optimizer
        if self.gradients is not None and options.gradient_dtype != options.master_dtype:
            self.decoded = torch.zeros_like(self.master)
        self._main_grads = self._views_of_gradients()
        self._gathering: list[dist.Work] = []
        self._reducing: list[dist.Work] = []
        self._reduced: Tensor | None = None  # where the running collective leaves its result

    def adopt_parameters(self) -> dict[Tensor, LocalStorage]:
        """Move the parameters into the bucket. They keep their identity, and so their ties."""
        layout, rank, storage = self.layout, self.options.shards.rank, {}
        for index, member in enumerate(layout.members):
            tensor, box = member.tensor, layout.box(index, rank)
            value = layout.shard_view(self.master, index, rank)
            if not tensor.is_meta:  # a plain PyTorch module has filled it
                value.copy_(tensor.detach()[within(box, member.placement.box)])
            moved = self._new_parameter(index, tensor.requires_grad)
            place(moved, member.placement)
            torch.utils.swap_tensors(tensor, moved)
            if hooks := tensor._backward_hooks:  # assigning them tells autograd of them again
                tensor._backward_hooks = hooks
            grad, accumulator = (
                None if shard is None else layout.shard_view(shard, index, rank)
                for shard in (self.decoded, self.gradient_shard)
            )
            storage[tensor] = LocalStorage(value, grad, box, self.options.replicas, accumulator)
            if member.placement.cast_to_compute_dtype and tensor.requires_grad:
                vars(tensor)["handle"] = new_handle(weakref.ref(tensor), self.options.device)
            if self.gradients is not None and self._reduces(last=True):
                tensor.register_post_accumulate_grad_hook(self._refuse_late_gradient)
            if not isinstance(into := self._main_grads[index], Tensor | None):
                tensor.register_post_accumulate_grad_hook(functools.partial(_move_gradient, into))
        self._attach_gradients()
        return storage

    def weight_tensors(self) -> list[Tensor | None]:
        """What it holds for the weights, for counting memory. Some may share their storage."""
        return [self.master, self.weights]

    def gradient_tensors(self) -> list[Tensor | None]:
        """Likewise for the gradients, with the buffer of a running reduction."""
        return [self.gradients, self.gradient_shard, self.decoded, self._reduced]

    def refresh(self) -> None:
        """Bring the weights that layers compute with up to date with the master weights."""
        if self.weights is not self.master:
            self.weights.copy_(self.master)

    def start_gather(self) -> None:
        """Start making the weights available, unless they are."""

    def wait_for_weights(self) -> None:
        if self._gathering:
            works, self._gathering = self._gathering, []
            wait(works)

    def release_weights(self) -> None:
        """The pass no longer needs the weights."""

    def zero_gradients(self) -> None:
        if self.gradients is not None:
            self.gradients.zero_()

    def open_gradients(self) -> None:
        """Let the backward pass add to the gradients in place."""
        for parameter, into in zip(self.parameters, self._main_grads, strict=True):
            vars(parameter)["main_grad"] = (
                parameter.grad if isinstance(into, Tensor | None) else into
            )

    def close_gradients(self, *, last: bool) -> None:
        """The bucket's gradients are complete. After the `last` micro-batch, start reducing."""
        for parameter in self.parameters:
            vars(parameter)["main_grad"] = None
        self.options.numerics.flush_gradients()
        if self.gradients is not None and self._reduces(last=last):
            self._start_reduce(self.gradients)

    def finish_reduce(self) -> None:
        """Wait until `gradient_shard` has the result of the running reduction, if there is one."""
        if self._reduced is not None and self.gradient_shard is not None:
            wait(self._reducing)
            self._take_reduced(self.gradient_shard, self._reduced)
            self._reducing, self._reduced = [], None

    def start_replica_reduce(self) -> list[dist.Work]:
        """Under HSDP, all-reduce the reduced shard over its replicas."""
        if self.gradient_shard is None or self.options.shards.size == 1:
            return []
        return self.options.replicas.start_all_reduce_(self.gradient_shard)

    def decode_gradients(self) -> None:
        """If the accumulators have a dtype of their own, convert their sums for the optimizer."""
        totals, out = self.gradient_shard, self.decoded
        if totals is not None and out is not None and out is not totals:
            self.options.numerics.read_gradients(totals, out)

    def _refuse_late_gradient(self, parameter: Tensor) -> None:
        if self._reduced is not None:
            raise InputError(
                f"a parameter of shape {list(parameter.shape)} is used by a layer before the one "
                "that holds it; assign it to an attribute of each layer that uses it"
            )

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.options.device)

    def _allocate_weights(self) -> Tensor:
        return self.master.to(self.options.compute_dtype)

    def _allocate_gradients(self) -> Tensor:
        return self._zeros(self.layout.shard_size * self.layout.shards, self.options.gradient_dtype)

    def _own_part(self, whole: Tensor | None) -> Tensor | None:
        return None if whole is None else self._shard_of(whole)

    def _shard_of(self, whole: Tensor) -> Tensor:
        return whole.view(self.layout.shards, -1)[self.options.shards.rank]

    def _new_parameter(self, index: int, trainable: bool) -> nn.Parameter:
        parameter = nn.Parameter(self.layout.view(self.master, index), trainable)
        if self.weights is not self.master:
            vars(parameter)["half_copy"] = self.layout.view(self.weights, index)
        return parameter

    def _views_of_gradients(self) -> list[MainGrad | None]:
        if self.gradients is None:
            return [None] * len(self.parameters)
        views = [self.layout.view(self.gradients, i) for i in range(len(self.parameters))]
        return [self.options.numerics.accumulator(view) for view in views]

    def _attach_gradients(self) -> None:
        """Let autograd add to the bucket. It can't add to an `Accumulator`; a hook does that."""
        for parameter, view in zip(self.parameters, self._main_grads, strict=True):
            if isinstance(view, Tensor):
                parameter.grad = view

    def _reduces(self, *, last: bool) -> bool:
        return last and self.options.replicas.size > 1

    def _start_reduce(self, gradients: Tensor) -> None:
        self._reduced = gradients.to(self.options.reduce_dtype)
        self._reducing = self.options.replicas.start_all_reduce_(self._reduced)

    def _take_reduced(self, shard: Tensor, reduced: Tensor) -> None:
        if reduced.dtype != shard.dtype:  # otherwise it is the same memory
            shard.copy_(reduced)


class ZeroBucket(Bucket):
    """A rank has the master weights of its shard alone. The parameters are in the compute dtype.

    Once a step, the gradients are reduce-scattered and the weights all-gathered, both in place.
    """

    def refresh(self) -> None:
        self.wait_for_weights()
        if (own := self._shard_of(self.weights)).dtype != self.master.dtype:
            own.copy_(self.master)
        self._gathering = self.options.shards.start_all_gather_into(self.weights, own)

    def _allocate_weights(self) -> Tensor:
        weights = self._zeros(self.master.numel() * self.layout.shards, self.options.compute_dtype)
        if weights.dtype == self.master.dtype:
            self.master = self._shard_of(weights)
        return weights

    def _new_parameter(self, index: int, trainable: bool) -> nn.Parameter:
        parameter = nn.Parameter(self.layout.view(self.weights, index), trainable)
        if trainable:
            parameter.grad_dtype = self.master.dtype  # type: ignore[attr-defined, unused-ignore]
        return parameter

    def _reduces(self, *, last: bool) -> bool:
        return last

    def _start_reduce(self, gradients: Tensor) -> None:
        whole = gradients.to(self.options.reduce_dtype)
        self._reduced = self._shard_of(whole)
        self._reducing = self.options.shards.start_reduce_scatter_into(self._reduced, whole)


class FsdpBucket(ZeroBucket):
    """The unsharded weights and gradients exist only while a pass is at the bucket's layer.

    They are freed by resizing their storage, as autograd may have saved views of the weights.
    In between, each parameter's `.data` is this rank's shard.
    """

    stays_gathered = False  # while set, passes don't release the weights

    def adopt_parameters(self) -> dict[Tensor, LocalStorage]:
        storage = super().adopt_parameters()
        layout, indices = self.layout, range(len(self.parameters))
        self._weight_shard = self.master.to(self.options.compute_dtype)
        self._whole = [layout.view(self.weights, index) for index in indices]
        self._parts = [
            layout.shard_view(self._weight_shard, i, self.options.shards.rank) for i in indices
        ]
        self._is_gathered = True
        self._free_gradients()
        self.release_weights()
        return storage

    def weight_tensors(self) -> list[Tensor | None]:
        return [*super().weight_tensors(), self._weight_shard]

    def refresh(self) -> None:
        self.release_weights()
        if self._weight_shard is not self.master:
            self._weight_shard.copy_(self.master)

    def start_gather(self) -> None:
        if not self._is_gathered:
            self._is_gathered = True
            self.weights.untyped_storage().resize_(self.weights.nbytes)
            shards = self.options.shards
            self._gathering = shards.start_all_gather_into(self.weights, self._weight_shard)
            for parameter, whole in zip(self.parameters, self._whole, strict=True):
                parameter.data = whole

    def release_weights(self) -> None:
        if self._is_gathered and not self.stays_gathered:
            self.wait_for_weights()
            self._is_gathered = False
            for parameter, part in zip(self.parameters, self._parts, strict=True):
                parameter.data = part
            self.weights.untyped_storage().resize_(0)

    def zero_gradients(self) -> None:
        if self.gradient_shard is not None:
            self.gradient_shard.zero_()

    def open_gradients(self) -> None:
        self.finish_reduce()
        if self.gradients is not None:
            self.gradients.untyped_storage().resize_(self.gradients.nbytes)
            self.gradients.zero_()
            self._attach_gradients()
        super().open_gradients()

    def _allocate_weights(self) -> Tensor:
        size = self.master.numel() * self.layout.shards
        return self.master.new_empty(size, dtype=self.options.compute_dtype)

    def _allocate_gradients(self) -> Tensor:
        size = self.master.numel() * self.layout.shards
        return self.master.new_empty(size, dtype=self.options.gradient_dtype)

    def _own_part(self, whole: Tensor | None) -> Tensor | None:
        return None if whole is None else torch.zeros_like(self.master, dtype=whole.dtype)

    def _reduces(self, *, last: bool) -> bool:
        return True

    def _take_reduced(self, shard: Tensor, reduced: Tensor) -> None:
        shard.add_(reduced)
        self._free_gradients()

    def _free_gradients(self) -> None:
        if self.gradients is not None:
            for parameter in self.parameters:
                parameter.grad = None
            self.gradients.untyped_storage().resize_(0)


def _move_gradient(into: Accumulator, parameter: Tensor) -> None:
    if parameter.grad is not None:
        into.add_(parameter.grad)
        parameter.grad = None
