"""Norms whose bits don't depend on how the elements are divided between ranks or tensors."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from runner.distributed.mesh import Mesh
from runner.distributed.placement import Shard
from runner.exact.fixed_point import row_chunks
from runner.exact.guard import padded
from runner.train.step_gather import gather_scalars

# Each element's power, relative to the largest one's, becomes an integer of this many bits.
POWER_BITS = 44
SUMMED_AT_ONCE = 1 << 18  # so many of those fit in an int64
LOW_BITS = 31  # such a sum is then split in two, so that all of them can be added too


def own_elements(shard: Shard, tensor: Tensor) -> Tensor:
    """This rank's share of `tensor`, which is shaped like `shard`. No element has two owners."""
    share = shard.replicas.share(tensor.numel()) if shard.first_copy else range(0)
    return tensor.flatten()[share.start : share.stop]


def local_peak(tensors: Sequence[Tensor]) -> Tensor | float:
    """The largest magnitude in `tensors`."""
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in tensor.aminmax()]
    return torch.stack(extremes).abs().amax() if extremes else 0.0


def exact_norms(
    tensors: Mapping[str, Sequence[Tensor]],
    p: float,
    mesh: Mesh,
    peaks: Mapping[str, Tensor] | None = None,
) -> dict[str, float]:
    """For each name, the p-norm over all ranks' `tensors`. All ranks call it with the same names.

    `peaks` has every rank's `local_peak`, if an earlier all-gather has carried them.
    """
    peaks = peaks or gather_scalars({name: local_peak(own) for name, own in tensors.items()}, mesh)
    norms = {name: peaks[name].amax().item() for name in tensors}
    summed = [name for name, peak in norms.items() if 0 < peak < math.inf and p < math.inf]
    if not summed:
        return norms
    halves: dict[str, Tensor | float] = {}
    for name in summed:
        chunks = (chunk for tensor in tensors[name] for chunk in row_chunks(tensor.flatten()))
        sums = [part for chunk in chunks for part in _sums_of_powers(chunk, norms[name], p)]
        stacked = torch.cat(sums) if sums else torch.zeros(1, dtype=torch.int64, device=mesh.device)
        halves[f"{name} high"] = (stacked >> LOW_BITS).sum()
        halves[f"{name} low"] = (stacked & (2**LOW_BITS - 1)).sum()
    table = gather_scalars(halves, mesh)
    for name in summed:
        high, low = (sum(map(int, table[f"{name} {half}"].tolist())) for half in ("high", "low"))
        norms[name] *= (((high << LOW_BITS) + low) / 2**POWER_BITS) ** (1 / p)
    return norms


def _sums_of_powers(values: Tensor, peak: float, p: float) -> tuple[Tensor, Tensor]:
    relative = values.float() / peak
    powers = relative.square_() if p == 2 else padded(torch.pow, relative.abs_(), p)
    integers, whole_rows = powers.mul_(2.0**POWER_BITS).long(), len(values) // SUMMED_AT_ONCE
    rows, rest = integers.tensor_split([whole_rows * SUMMED_AT_ONCE])
    return rows.view(whole_rows, SUMMED_AT_ONCE).sum(1), rest.sum(0, keepdim=True)
