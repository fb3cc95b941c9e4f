"""The gradient's global norm, from numbers that ride on the step's all-gather.

The gradient's norm over the whole model, and clipping by it.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from runner.config.training import ClipConfig
from runner.distributed.placement import Shard
from runner.exact.norm import exact_norms, local_peak, own_elements
from runner.pipeline.model import Model

EPSILON = 1e-6  # as in `torch.nn.utils.clip_grad_norm_`


def local_grad_norm(shards: Sequence[Shard], p: float, device: torch.device) -> Tensor:
    """The p-norm over this rank's `counted` shards. It is non-finite if any local gradient is."""
    shards = [shard for shard in shards if shard.value.numel()]
    if not shards:
        return torch.zeros((), device=device)
    grads = [shard.grad for shard in shards]
    norms = (
        torch._foreach_norm(grads, p)
        if device.type == "cuda" and p == 2
        else [_norm(g, p) for g in grads]
    )
    # Zero times infinity is NaN, so a replica that isn't counted still reports an overflow.
    counted = [
        norm if shard.counted else norm * 0 for shard, norm in zip(shards, norms, strict=True)
    ]
    return combine_norms(torch.stack(counted), p)


def combine_norms(magnitudes: Tensor, p: float) -> Tensor:
    """The p-norm of `magnitudes`. Powers are taken relative to the largest, so none overflows."""
    peak = magnitudes.amax()
    if math.isinf(p):
        return peak
    relative = magnitudes / peak.clamp(min=torch.finfo(peak.dtype).tiny)
    return peak * relative.pow_(p).sum() ** (1 / p)


def clip_grad_norm(
    shards: Sequence[Shard], norm: float, config: ClipConfig, unscale: float = 1.0
) -> None:
    """Unscale and clip the gradients in one pass. `norm` is their norm after unscaling."""
    clip = 1.0 if config.max_norm is None else min(1.0, config.max_norm / (norm + EPSILON))
    if shards and unscale * clip != 1:
        torch._foreach_mul_([shard.grad for shard in shards], unscale * clip)


def _norm(grad: Tensor, p: float) -> Tensor:
    flat = grad.flatten()
    # On a CPU, `dot` is several times faster than `vector_norm`, and rounds less.
    return flat.dot(flat).sqrt() if p == 2 else combine_norms(flat.abs(), p)


log = logging.getLogger(__name__)


class GradientNorm:
    def __init__(self, model: Model, p: float) -> None:
        self.model, self.p = model, p

    def rank_values(self, micro_batches: int) -> dict[str, Tensor | float]:
        """What this rank adds to the all-gather. The global batch had `micro_batches`."""
        return {"norm": local_grad_norm(self.model.trainable, self.p, self.model.mesh.device)}

    def combine(self, table: Mapping[str, Tensor]) -> float:
        """The norm, which isn't finite if the gradient is unusable. All ranks must call it."""
        return combine_norms(table["norm"], self.p).item()


class ExactGradientNorm(GradientNorm):
    """For `train.exact`. It takes a second all-gather."""

    def rank_values(self, micro_batches: int) -> dict[str, Tensor | float]:
        fixed_point = self.model.data_parallel.fixed_point
        assert fixed_point is not None
        return {
            "peak": local_peak(self._own()),
            "overflow_ratio": fixed_point.overflow_ratio(micro_batches),
        }

    def combine(self, table: Mapping[str, Tensor]) -> float:
        overflow_ratio = table["overflow_ratio"].amax().item()
        if 1 <= overflow_ratio < math.inf:
            log.warning(
                "a gradient is %.3g times too large for the accumulators of train.exact, so this "
                "step is skipped. If the loss is that large by design, scale it down",
                overflow_ratio,
            )
        if not overflow_ratio < 1:
            return math.nan
        return exact_norms({"peak": self._own()}, self.p, self.model.mesh, table)["peak"]

    def _own(self) -> list[Tensor]:
        return [own_elements(shard, shard.grad) for shard in self.model.trainable]
