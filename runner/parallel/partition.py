"""Cutting a model's layers into pipeline stages of about equal cost."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from torch import nn

from runner.config.errors import InputError
from runner.config.schema import ParallelConfig
from runner.parallel.placement import placement_of


def partition(layers: Mapping[str, nn.Module], layout: ParallelConfig) -> list[list[str]]:
    """The names of each stage's layers. The first layer, a lookup, never gets a stage to itself."""
    first, *names = layers
    if len(names) < layout.stages:
        raise InputError(
            f"the model has {len(names)} layers after its embedding, too few for "
            f"{layout.stages} stages; lower parallel.pp or parallel.virtual_stages"
        )
    runs = _balance([_cost(layers[name]) for name in names], layout.stages)
    stages = [names[run.start : run.stop] for run in runs]
    stages[0].insert(0, first)
    return stages


def _cost(layer: nn.Module) -> float:
    """Multiplications for one token: a layer's own `cost`, or else one for each weight."""
    if isinstance(cost := getattr(layer, "cost", None), int | float):
        return cost
    own = sum(math.prod(placement_of(p).shape) for p in layer.parameters(recurse=False))
    return own + sum(map(_cost, layer.children()))


def _balance(costs: Sequence[float], stages: int) -> list[range]:
    """Cut `costs` into `stages` runs, so that the dearest run is as cheap as it can be."""
    totals = [0.0, *accumulate(costs)]
    # For the first `stop` layers: the dearest run, the sum of squares to break ties, and the cuts.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, (0,))}
    for remaining in reversed(range(stages)):
        best = {
            stop: min(
                (max(worst, cost), squares + cost**2, (*cuts, stop))
                for start, (worst, squares, cuts) in best.items()
                if start < stop
                for cost in [totals[stop] - totals[start]]
            )
            for stop in range(min(best) + 1, len(costs) - remaining + 1)
        }
    return [range(start, stop) for start, stop in pairwise(best[len(costs)][2])]
