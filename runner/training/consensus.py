"""The one exchange in a step through which all ranks come to the same decisions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.parallel.mesh import Mesh


def exchange(values: Mapping[str, Tensor | float], mesh: Mesh) -> dict[str, Tensor]:
    """Each named number of every rank, as a float64 vector on the host.

    The numbers are gathered rather than reduced: each may then be combined in its own way, a NaN
    can't get lost, and a GPU is waited for only once.
    """
    on_host = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
    on_device = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    mine = torch.tensor(list(on_host.values()), dtype=torch.float64)
    if on_device:
        mine = torch.cat(
            [mine, torch.stack([value.double() for value in on_device.values()]).cpu()]
        )
    # By name, since what is a tensor on one rank may be a plain zero on another.
    order = sorted(range(len(values)), key=[*on_host, *on_device].__getitem__)
    table = torch.stack(mesh.host.gather(mine[order]), dim=1)
    return dict(zip(sorted(values), table, strict=True))
