"""The per-step all-gather of scalars, from which all ranks make the same decisions."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from runner.distributed.mesh import Mesh

RESOLUTION = 2.0**-32  # of an exact sum, which may then have four million terms


def gather_scalars(values: Mapping[str, Tensor | float], mesh: Mesh) -> dict[str, Tensor]:
    """All-gather named scalars. Each becomes a float64 host vector, indexed by rank.

    The numbers are gathered rather than reduced: each may then be combined in its own way, a NaN
    can't get lost, and there is only one host sync.
    """
    on_host = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
    on_device = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    # Over gloo, an all-gather is a ring of TCP hops through every rank, with the GPUs idle.
    group, device = (mesh.world, mesh.device) if mesh.world.nccl else (mesh.host, "cpu")
    numbers = torch.tensor(list(on_host.values()), dtype=torch.float64)
    scalars = dict(zip(on_host, numbers.to(device, non_blocking=True), strict=True))
    if on_device:
        numbers = torch.stack([value.double() for value in on_device.values()])
        scalars |= zip(on_device, numbers.to(device), strict=True)
    # Sorted by name, since what is a tensor on one rank may be a plain zero on another.
    names = sorted(values)
    table = group.all_gather_stacked(torch.stack([scalars[name] for name in names])).cpu()
    return dict(zip(names, table.T.contiguous(), strict=True))


def gather_sums(
    terms: Mapping[str, Sequence[Tensor]], others: Mapping[str, Tensor | float], mesh: Mesh
) -> tuple[dict[str, float], dict[str, Tensor]]:
    """Sum each name's `terms` over all ranks, and `gather_scalars` the `others` in the same call.

    Under `train.exact` a term's whole and fractional parts are summed apart, as integers in
    float64, so the sum doesn't depend on which rank has which terms.
    """
    if mesh.exact_slices is None:
        table = gather_scalars({**others, **{name: sum(own) for name, own in terms.items()}}, mesh)
        return {name: table[name].sum().item() for name in terms}, table
    values = dict(others)
    for name, own in terms.items():
        values[name] = values[f"{name} fraction"] = 0.0
        if own:
            stacked = torch.stack(list(own)).double()
            values[name] = (whole := stacked.round()).sum()
            values[f"{name} fraction"] = ((stacked - whole) / RESOLUTION).round().sum()
    table = gather_scalars(values, mesh)
    sums = {
        name: table[name].sum() + table[f"{name} fraction"].sum() * RESOLUTION for name in terms
    }
    return {name: total.item() for name, total in sums.items()}, table
