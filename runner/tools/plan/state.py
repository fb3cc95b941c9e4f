"""What the data-parallel engine and the optimizer hold and send, observed by running them."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from runner.assembly import numerics_of
from runner.config.optim import OptimConfig
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.distributed.buckets import Bucket, BucketLayout, BucketOptions, BucketParam
from runner.distributed.data_parallel import DataParallel
from runner.distributed.groups import Group
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter, placement_of
from runner.distributed.whole_matrices import (
    ROUND_ELEMENTS,
    MatrixFunction,
    WholeMatrices,
    iteration_dtype,
)
from runner.kernels.matmul import DTYPES
from runner.tools.plan.model_profile import Numbers, StageProfile
from runner.tools.plan.tracing import CountingGroup, ring_share
from runner.train.optimizer import build_optimizer

# The gathered matrices, and at most three tensors of their size in a Newton-Schulz iteration.
WORKING_COPIES = 4


class _ParamState(NamedTuple):
    """What an optimizer keeps for one parameter."""

    copies: float  # of the parameter's size
    extra_bytes: int

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, weight: Tensor) -> "_ParamState":
        slots = [slot for slot in optimizer.state[weight].values() if torch.is_tensor(slot)]
        shaped = sum(slot.nbytes for slot in slots if slot.shape == weight.shape)
        return cls(shaped / weight.nbytes, sum(slot.nbytes for slot in slots) - shaped)


class OptimizerUsage(NamedTuple):
    """What an optimizer needs, measured in a step on two small parameters."""

    hidden: _ParamState  # for a hidden matrix
    other: _ParamState
    whole_matrix_calls: int

    @classmethod
    def of(cls, config: OptimConfig) -> "OptimizerUsage":
        weights = [torch.ones(8, 8), torch.ones(8, 8)]
        for weight in weights:
            weight.grad = torch.ones(8, 8)
        groups = [{"params": weights, "weight_decay": config.weight_decay}]
        optimizer = build_optimizer(groups, config, matrices := _CountingMatrices(weights[0]))
        optimizer.step()
        hidden, other = (_ParamState.of(optimizer, weight) for weight in weights)
        return cls(hidden, other, matrices.calls)

    def bytes_for(self, bucket: BucketLayout, dtype: torch.dtype) -> float:
        """The state of a bucket's first shard."""
        total = 0.0
        for member, start in zip(bucket.members, bucket.starts, strict=False):
            if (rows := min(member.rows, bucket.shard_rows - start)) <= 0:
                break
            kept = self.hidden if member.placement.hidden else self.other
            total += kept.copies * rows * bucket.row_length * dtype.itemsize + kept.extra_bytes
        return total


@dataclass(frozen=True)
class StateBytes:
    """Bytes for each pipeline rank, on its first data-parallel rank."""

    weights: Numbers  # the master weights, and their copy in half precision
    gradients: Numbers
    optimizer: Numbers
    ema: Numbers
    buffers: Numbers  # gradients cast to `ddp.reduce_dtype` for their all-reduce
    sent_each_step: Numbers
    sent_each_micro_batch: Numbers
    sent_for_tp: Numbers  # for the gradients of parameters replicated over tp, and whole matrices
    sent_for_ties: Numbers
    updating: Numbers  # temporary memory during the optimizer's step
    gathered: Numbers  # for each layer: what FSDP holds whole while the backward pass is there


def state_of(
    config: Config, stages: Sequence[StageProfile], optimizer: OptimizerUsage
) -> StateBytes:
    layout = config.parallel
    mesh = _replicas_mesh(layout.replicas, layout.ep).with_numerics(numerics_of(config))
    engine = DataParallel(config, mesh, "training")
    totals, gathered = np.zeros((layout.pp, 10)), []
    for index, stage in enumerate(stages):
        row, by_layer = totals[index % layout.pp], np.zeros(stage.layers + 1)
        row[0] += stage.buffer_bytes
        for kind, bucket, options in engine.plan(stage.members):
            first, span = bucket.members[0], bucket.layers
            learns = first.tensor.requires_grad  # what PyTorch's DDP holds and sends is the same
            usage = _observe(kind, bucket.shard_size, replace(options, has_gradients=learns))
            # Weights are prefetched a layer early, and gradients reduced until a layer later.
            by_layer[span.start : span.stop + 1] += usage.gathered_weights
            by_layer[max(span.start - 1, 0) : span.stop] += usage.gathered_gradients
            owned = min(bucket.shard_rows, bucket.starts[-1]) * bucket.row_length
            updated = owned * options.master_dtype.itemsize if learns else 0
            summed = owned * options.gradient_dtype.itemsize if learns else 0
            for_tp, for_dp = _whole_matrix_traffic(config, bucket, options, optimizer)
            row += (
                usage.weights,
                usage.gradients,
                optimizer.bytes_for(bucket, options.master_dtype) if learns else 0,
                0 if config.ema.decay is None else updated,
                usage.narrowed,
                usage.sent_each_step + for_dp,
                usage.sent_each_micro_batch,
                2 * ring_share(layout.tp) * summed * _partial_share(bucket, layout) + for_tp,
                summed * stage.tie_passes.get(first.tensor, 0),
                updated / options.replicas.size if config.diagnostics.every else 0,  # old weights
            )
        gathered.append(by_layer[:-1])
    for rank in range(layout.pp) if optimizer.whole_matrix_calls else ():
        members = [member for stage in stages[rank :: layout.pp] for member in stage.members]
        totals[rank, -1] += _whole_matrix_bytes(config, members)
    return StateBytes(*totals.T, gathered=np.concatenate(gathered))  # type: ignore[misc]


class _CountingMatrices(WholeMatrices):
    def __init__(self, weight: Tensor) -> None:
        super().__init__([], Mesh(ParallelConfig()), torch.float32)
        self.parameters, self.calls = [weight], 0

    def map_(self, function: MatrixFunction, tensors: Sequence[Tensor]) -> None:
        self.calls += 1


class _BucketUsage(NamedTuple):
    weights: int
    gradients: int
    gathered_weights: int
    gathered_gradients: int
    narrowed: int
    sent_each_step: float
    sent_each_micro_batch: float


def _whole_matrix_bytes(config: Config, members: Iterable[BucketParam]) -> float:
    """The temporary memory of a rank that works on its share of a pipeline rank's `members`."""
    shapes = [member.placement.shape for member in _hidden(members)]
    ranks = config.parallel.world_size // config.parallel.pp
    share = min(sum(map(math.prod, shapes)) / ranks, ROUND_ELEMENTS)
    largest = max((math.prod(shape[-2:]) for shape in shapes), default=0)
    return WORKING_COPIES * max(share, largest) * _itemsize(config)


def _whole_matrix_traffic(
    config: Config, bucket: BucketLayout, options: BucketOptions, optimizer: OptimizerUsage
) -> tuple[float, float]:
    """The bytes that a rank sends on average in a step for one bucket, over tp and over dp."""
    for_tp = for_dp = 0.0
    replicas = options.replicas.size
    for member in _hidden(bucket.members) if optimizer.whole_matrix_calls else ():
        held = math.prod(member.shape) / bucket.shards
        held *= _itemsize(config) * optimizer.whole_matrix_calls
        tp = config.parallel.tp if member.placement.split else 1
        shards = max(1, member.shape[-2] / bucket.shard_rows)  # that a matrix is spread over
        moved = 2 * held / replicas * (1 - 1 / (tp * shards))  # to its owner, and back
        over_tp = 2 * held / replicas * ring_share(tp) / shards
        for_tp += over_tp
        for_dp += moved - over_tp + held * ring_share(replicas)
    return for_tp, for_dp


def _hidden(members: Iterable[BucketParam]) -> list[BucketParam]:
    return [m for m in members if m.placement.hidden and m.tensor.requires_grad]


def _itemsize(config: Config) -> int:
    return iteration_dtype(DTYPES[config.precision.name]).itemsize


def _partial_share(bucket: BucketLayout, layout: ParallelConfig) -> float:
    if layout.tp == 1:
        return 0
    if (first := bucket.members[0].placement).split:  # replicated heads go round a smaller ring
        return ring_share(first.copies) / ring_share(layout.tp)
    partial = (
        m for m in bucket.members if m.placement.grad_needs_tp_reduce or layout.sequence_parallel
    )
    return sum(member.rows for member in partial) / bucket.starts[-1]


@functools.lru_cache(maxsize=64)
def _replicas_mesh(dp: int, ep: int) -> Mesh:
    return Mesh(ParallelConfig(dp=dp, ep=ep), device="meta")


def _observe(kind: type[Bucket], shard_size: int, options: BucketOptions) -> _BucketUsage:
    sizes = options.shards.size, options.replicas.size
    alone = replace(options, shards=Group(), replicas=Group())
    return _run_bucket(cast(Any, kind), shard_size, sizes, alone)  # mypy can't hash a class


@functools.lru_cache(maxsize=4096)
def _run_bucket(
    kind: type[Bucket], shard_size: int, sizes: tuple[int, int], options: BucketOptions
) -> _BucketUsage:
    """Take a bucket through a step of two micro-batches."""
    counters = [CountingGroup(0, size) for size in sizes]
    shards, replicas = (Group(tuple(range(c.size())), 0, c) for c in counters)
    tensor = parameter(shard_size * shards.size, initial=Initial())
    tensor.requires_grad_(options.has_gradients)
    layout = BucketLayout((BucketParam(tensor, placement_of(tensor), range(1)),), shards.size)
    bucket = kind(layout, replace(options, shards=shards, replicas=replicas))
    bucket.adopt_parameters()

    def held() -> int:
        return _bytes(*bucket.weight_tensors(), *bucket.gradient_tensors())

    resident, gradients = held(), _bytes(*bucket.gradient_tensors())
    marks, sent = list[int](), list[float]()
    for last in (False, True):
        bucket.start_gather()
        bucket.release_weights()
        marks = []
        for event in (
            bucket.start_gather,
            bucket.open_gradients,
            functools.partial(bucket.close_gradients, last=last),
        ):
            event()
            marks.append(held())
        bucket.finish_reduce()
        bucket.release_weights()
        sent.append(sum(counter.sent for counter in counters))
    bucket.start_replica_reduce()
    if options.has_gradients:
        bucket.refresh()
    once = sum(counter.sent for counter in counters) - 2 * sent[0]
    passing = map(int, np.diff([resident, *marks]))
    return _BucketUsage._make([resident - gradients, gradients, *passing, once, sent[0]])


def _bytes(*tensors: Tensor | None) -> int:
    return sum(s.nbytes() for s in {t.untyped_storage() for t in tensors if t is not None})
