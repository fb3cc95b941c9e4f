"""Checking that the copies of each parameter, on tp ranks, replicas and stages, stay equal.

Only one copy is saved, so a run whose copies drift apart trains a model that no checkpoint holds.
Both checks sync with the host, and all ranks must call them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.distributed.placement import Shard
from runner.errors import RunError
from runner.pipeline.model import Model

# Relative to a tensor's norm. GPUs may each sum in an order of their own: some kernels use atomics,
# and each rank tunes its compiled ones.
CPU_TOLERANCE, GPU_TOLERANCE = 1e-6, 2e-2
SAMPLE_SIZE = 1 << 14  # about this many elements of a larger tensor are compared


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
    found = dict(pair for pairs in model.mesh.host.all_gather_object(differing) for pair in pairs)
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
