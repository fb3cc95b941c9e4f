"""The per-step all-gather of scalars, from which all ranks make the same decisions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.parallel.mesh import Mesh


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
