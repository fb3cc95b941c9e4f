"""Cutting a model's layers into pipeline stages of about equal cost."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from torch import nn

from runner.config.parallel import ParallelConfig
from runner.errors import InputError
from runner.nn.layer import Layer, cost_of


def partition(
    layers: Mapping[str, nn.Module], layout: ParallelConfig, length: int = 0
) -> list[list[str]]:
    """The names of each stage's layers, for sequences of `length`.

    Stage `split_rank` starts with the layer that `begins_decoder`, if there are both.
    """
    names, stages, split = list(layers), layout.stages, layout.split_rank
    costs = [cost_of(layer, length) for layer in layers.values()]
    marks = [isinstance(layer, Layer) and layer.begins_decoder for layer in layers.values()]
    if split is None or stages == 1 or not any(marks):
        return _cut(names, costs, stages)
    at = marks.index(True)
    return _cut(names[:at], costs[:at], split) + _cut(names[at:], costs[at:], stages - split)


def _cut(names: list[str], costs: list[float], stages: int) -> list[list[str]]:
    """The first layer, the embedding, never gets a stage to itself."""
    first, *others = names
    if not 0 < stages <= len(others):
        raise InputError(
            f"{len(others)} layers after {first} can't fill {stages} stages; change parallel.pp, "
            "parallel.virtual_stages or parallel.split_rank"
        )
    cuts = [others[run.start : run.stop] for run in _balance(costs[1:], stages)]
    cuts[0].insert(0, first)
    return cuts


def _balance(costs: Sequence[float], stages: int) -> list[range]:
    """Split `costs` into `stages` contiguous ranges, minimizing the largest total."""
    totals = [0.0, *accumulate(costs)]
    # For the first `stop` layers: the largest total, the sum of squares (for ties), and the cuts.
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
