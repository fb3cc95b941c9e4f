"""Norms of tensors that are spread over the ranks, and clipping by the gradient's norm.

Each element counts once, however many ranks hold a copy. `local_grad_norm` and `combine_norms` are
the fast way. `reproducible_norms` sums integers, so its bits don't depend on the layout.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from runner.config.training import ClipConfig
from runner.distributed.groups import ProcessGroups
from runner.distributed.placement import Shard
from runner.kernels.reproducible import padded, row_chunks
from runner.kernels.threads import GRAIN_ELEMENTS, all_threads

EPSILON = 1e-6  # as in `torch.nn.utils.clip_grad_norm_`
# Each element's power, relative to the largest one's, becomes an integer of this many bits.
POWER_BITS = 44
SUMMED_AT_ONCE = 1 << 18  # so many of those fit in an int64
LOW_BITS = 31  # such a sum is then split in two, so that all of them can be added too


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
        with all_threads():
            torch._foreach_mul_([shard.grad for shard in shards], unscale * clip)


def own_elements(shard: Shard, tensor: Tensor) -> Tensor:
    """This rank's share of `tensor`, which is shaped like `shard`. No element has two owners."""
    share = shard.replicas.share(tensor.numel()) if shard.first_copy else range(0)
    return tensor.flatten()[share.start : share.stop]


def local_peak(tensors: Sequence[Tensor]) -> Tensor | float:
    """The largest magnitude in `tensors`."""
    extremes = [extreme for tensor in _in_few_vectors(tensors) for extreme in tensor.aminmax()]
    return torch.stack(extremes).abs().amax() if extremes else 0.0


def reproducible_norms(
    tensors: Mapping[str, Sequence[Tensor]],
    p: float,
    mesh: ProcessGroups,
    peaks: Mapping[str, Tensor] | None = None,
) -> dict[str, float]:
    """For each name, the p-norm over all ranks' `tensors`. All ranks call it with the same names.

    `peaks` has every rank's `local_peak`, if an earlier all-gather has carried them.
    """
    peaks = peaks or mesh.gather_scalars({name: local_peak(own) for name, own in tensors.items()})
    norms = {name: peaks[name].amax().item() for name in tensors}
    summed = [name for name, peak in norms.items() if 0 < peak < math.inf and p < math.inf]
    if not summed:
        return norms
    halves: dict[str, Tensor | float] = {}
    for name in summed:
        chunks = (chunk for whole in _in_few_vectors(tensors[name]) for chunk in row_chunks(whole))
        sums = [part for chunk in chunks for part in _sums_of_powers(chunk, norms[name], p)]
        stacked = torch.cat(sums) if sums else torch.zeros(1, dtype=torch.int64, device=mesh.device)
        halves[f"{name} high"] = (stacked >> LOW_BITS).sum()
        halves[f"{name} low"] = (stacked & (2**LOW_BITS - 1)).sum()
    table = mesh.gather_scalars(halves)
    for name in summed:
        high, low = (sum(map(int, table[f"{name} {half}"].tolist())) for half in ("high", "low"))
        norms[name] *= (((high << LOW_BITS) + low) / 2**POWER_BITS) ** (1 / p)
    return norms


def _in_few_vectors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same elements. Small tensors are joined, as launching kernels would take their time."""
    small = [x.flatten() for x in tensors if 0 < x.numel() < GRAIN_ELEMENTS]
    large = [x.flatten() for x in tensors if x.numel() >= GRAIN_ELEMENTS]
    return [torch.cat(small), *large] if small else large


def _norm(grad: Tensor, p: float) -> Tensor:
    flat = grad.flatten()
    # On a CPU, `dot` is several times faster than `vector_norm`, and rounds less.
    return flat.dot(flat).sqrt() if p == 2 else combine_norms(flat.abs(), p)


def _sums_of_powers(values: Tensor, peak: float, p: float) -> tuple[Tensor, Tensor]:
    relative = values.float() / peak
    powers = relative.square_() if p == 2 else padded(torch.pow, relative.abs_(), p)
    integers, whole_rows = powers.mul_(2.0**POWER_BITS).long(), len(values) // SUMMED_AT_ONCE
    rows, rest = integers.tensor_split([whole_rows * SUMMED_AT_ONCE])
    return rows.view(whole_rows, SUMMED_AT_ONCE).sum(1), rest.sum(0, keepdim=True)
