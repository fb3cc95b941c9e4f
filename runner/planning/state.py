"""The bytes that stay on a rank from step to step, and the traffic that keeps replicas alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.config.training import OptimConfig
from runner.kernels.precision import DTYPES
from runner.parallel.data_parallel import DataParallel, data_parallel
from runner.parallel.mesh import Mesh
from runner.parallel.placement import owners_of
from runner.planning.meta_stubs import ring_share
from runner.planning.model_profile import ModelProfile, Numbers

Build = Callable[[list[dict[str, Any]], OptimConfig], torch.optim.Optimizer]


class Slots(NamedTuple):
    """What an optimizer keeps for one parameter."""

    copies: float  # of the parameter's size
    extra_bytes: int

    @classmethod
    def of(cls, build: Build, config: OptimConfig) -> "Slots":
        """Measured in a step on a small parameter."""
        weight = torch.ones(8, 8)
        weight.grad = torch.ones(8, 8)
        optimizer = build([{"params": [weight], "weight_decay": config.weight_decay}], config)
        optimizer.step()
        slots = [slot for slot in optimizer.state[weight].values() if torch.is_tensor(slot)]
        shaped = sum(slot.nbytes for slot in slots if slot.shape == weight.shape)
        return cls(shaped / weight.nbytes, sum(slot.nbytes for slot in slots) - shaped)


@dataclass(frozen=True)
class Holdings:
    """What the first data-parallel rank keeps of each kind of tensor, as its engine says."""

    whole: Numbers  # bytes
    held: Numbers  # less than `whole` under FSDP, and the most that any replica holds
    learns: Numbers  # 1 or 0
    sharded: Numbers  # 1 or 0
    replicas: Numbers  # how many ranks hold the same

    @classmethod
    def of(cls, profile: ModelProfile, config: Config) -> "Holdings":
        mesh = Mesh(ParallelConfig(dp=config.parallel.dp, ep=config.parallel.ep), device="meta")
        engine, plain = data_parallel(config.ddp, mesh), DataParallel(config.ddp, mesh)
        rows = []
        for tensor in profile.kinds:
            box, replicas = holding = engine.holding(tensor)
            held = math.prod(map(len, box)) * tensor.element_size()
            sharded = holding != plain.holding(tensor)
            rows.append((tensor.nbytes, held, tensor.requires_grad, sharded, replicas.size))
        return cls(*np.array(rows, np.float64).T)


@dataclass(frozen=True)
class State:
    """Bytes for each pipeline rank, on its fullest data-parallel replica."""

    replica: Numbers
    weights: Numbers
    gradients: Numbers
    optimizer: Numbers
    ema: Numbers
    buffers: Numbers  # held throughout the passes
    largest_layer: float  # as FSDP gathers it
    largest_gradient: float
    sent_each_step: Numbers
    sent_each_micro_batch: Numbers


def state_of(
    config: Config, counts: Numbers, by_layer: Numbers, tensors: Holdings, slots: Slots
) -> State:
    """`counts`, [pp ranks, kinds], and `by_layer`, [layers, kinds], say how many tensors."""
    ddp, dp, learning = config.ddp, config.parallel.dp, tensors.held * tensors.learns
    replica, updated, parameters = np.array([_updated(config, row, tensors) for row in counts]).T

    narrowing = DTYPES[ddp.reduce_dtype].itemsize / 4 if ddp.name == "local" else 1
    passes = 2 * narrowing + config.optim.zero  # an all-reduce, and ZeRO's broadcast
    ring = np.array([ring_share(count) for count in tensors.replicas])
    gathers = 1 if ddp.keep_gathered else 2
    padded = tensors.held * dp * tensors.sharded

    buffers = counts @ (padded * ddp.keep_gathered + learning * ring.astype(bool) * (narrowing % 1))
    return State(
        replica=replica,
        weights=counts @ tensors.held,
        gradients=counts @ learning,
        optimizer=slots.copies * updated + slots.extra_bytes * parameters,
        ema=updated * (config.ema.decay is not None),
        buffers=buffers,
        largest_layer=(by_layer @ padded).max(),
        largest_gradient=(tensors.whole * tensors.learns).max(),
        sent_each_step=counts @ (learning * ring * passes),
        sent_each_micro_batch=counts @ (padded * ring_share(dp) * (gathers + tensors.learns)),
    )


def _updated(config: Config, counts: Numbers, tensors: Holdings) -> tuple[int, float, float]:
    """The replica that updates the most, and the bytes and the number of its parameters."""
    dp = config.parallel.dp
    counts = counts * tensors.learns
    if not config.optim.zero:
        return 0, float(counts @ tensors.held), counts.sum()
    totals = np.zeros((2, dp))
    for replicas in {int(count) for count in tensors.replicas}:  # experts have fewer
        sizes = tensors.held.repeat((counts * (tensors.replicas == replicas)).astype(int))
        owners = np.array(owners_of(sizes.astype(int).tolist(), replicas), np.int64)
        owned = [np.bincount(owners, weights, replicas) for weights in (sizes, None)]
        totals += np.repeat(owned, dp // replicas, axis=1)
    fullest = 0 if tensors.sharded.any() else int(totals[0].argmax())
    return fullest, totals[0, fullest], totals[1, fullest]
