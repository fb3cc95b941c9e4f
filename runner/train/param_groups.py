"""Each parameter's weight decay and learning-rate scale, from `optim.groups`."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

from runner.config.optim import GroupConfig, OptimConfig
from runner.config.request import suggest
from runner.distributed.placement import Shard
from runner.errors import InputError

UNMATCHED = GroupConfig(match="*")


def match_groups(groups: Iterable[GroupConfig], names: Mapping[str, str]) -> dict[str, GroupConfig]:
    """The first group that matches each parameter, given the whole model's `names` by path.

    A tied weight matches under any of its paths.
    """
    found: dict[str, GroupConfig] = {}
    for group in groups:
        matches = {name for path, name in names.items() if fnmatch.fnmatchcase(path, group.match)}
        if not matches:
            hint = suggest(group.match, names) or f"; names look like {', '.join(list(names)[:4])}"
            raise InputError(f"optim.groups: {group.match} matches no parameter{hint}")
        if matches <= found.keys():
            raise InputError(
                f"optim.groups: earlier groups match all that {group.match} matches, and the "
                "first match wins; move it up"
            )
        found = dict.fromkeys(matches, group) | found
    return dict.fromkeys(names.values(), UNMATCHED) | found


def param_groups(
    shards: Iterable[Shard], matched: Mapping[str, GroupConfig], config: OptimConfig
) -> list[dict[str, Any]]:
    """PyTorch's parameter groups. Matrices never share one with norms and biases."""
    groups: dict[object, dict[str, Any]] = {}
    for shard in shards:
        group, is_matrix = matched[shard.name], shard.placement.decays
        usual = config.weight_decay if is_matrix else 0.0
        decay = usual if group.weight_decay is None else group.weight_decay
        kind = is_matrix, decay, group.lr_scale
        groups.setdefault(kind, {"params": [], "weight_decay": decay})["params"].append(shard.value)
    return list(groups.values())
