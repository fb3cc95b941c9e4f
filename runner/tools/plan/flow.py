"""What the forward and backward passes hold and send on each pp rank, by the real schedule."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from runner.pipeline.schedule import pipeline_schedule
from runner.tools.plan.model_profile import Cuts, Numbers
from runner.tools.plan.tracing import Usage

# The gradients that a layer's backward pass holds at once, relative to what the layer saved.
GRADIENT_SHARE = 0.5
# Under cp, attention's backward holds the gathered keys and values, their gradients, and two
# copies of those in the order of the reduce-scatter.
GATHERED_COPIES = 4


class Flow:
    """A step's schedule on `ranks` pp ranks. `bubble` is the share for which a rank is idle."""

    def __init__(self, ranks: int, stages: int, micros: int) -> None:
        # Once the pipeline is full, each further round of micro-batches repeats the one before.
        few = min(micros, ranks if stages == ranks else 2 * ranks + micros % ranks)
        self.ranks, self.in_flight = ranks, _in_flight(ranks, stages, few)
        passes = 2 * stages // ranks  # of one micro-batch on one rank
        ticks = len(self.in_flight) + passes * (micros - few)
        self.bubble = 1 - passes * micros / ticks

    def peak(self, sizes: Numbers) -> Numbers:
        """The most that each rank holds at once, if a stage keeps `sizes` for each micro-batch."""
        held = (self.in_flight * sizes).reshape(len(self.in_flight), -1, self.ranks)
        most: Numbers = held.sum(1).max(0)
        return most


@dataclass(frozen=True)
class Passes:
    """For each pipeline rank: bytes at their peak, and what one micro-batch sends and costs."""

    activations: Numbers
    outputs: Numbers  # of stages, kept until their backward pass
    working: Numbers  # for each layer: what its backward pass adds, less what later layers freed
    tp: Numbers
    pp: Numbers
    ep: Numbers
    cp: Numbers
    exchanges: Numbers
    flops: Numbers


def passes_of(
    usages: Numbers, flops: Numbers, cuts: Cuts, flow: Flow, recompute: bool | str
) -> Passes:
    """From each layer's `usages` and the `flops` of its forward pass."""
    layers, starts = Usage(*usages.T), np.array(cuts[:-1])

    def by_rank(stages: Numbers) -> Numbers:
        return stages.reshape(-1, flow.ranks)

    def total(values: Numbers | float) -> Numbers:
        summed: Numbers = by_rank(np.add.reduceat(values, starts)).sum(0)
        return summed

    redone = np.arange(len(usages)) < (len(usages) - 1 if recompute else 0)  # never the head
    again = redone & (recompute is True)  # its matmuls and collectives run a second time
    forwards = np.where(again, 2, 1)
    own = np.where(redone, layers.inputs + np.where(again, 0, layers.expensive), layers.saved)
    shared = np.where(redone, layers.inputs_handed_on, layers.saved_and_handed_on)
    saved = np.add.reduceat(own, starts) + np.maximum.reduceat(shared, starts)

    boundaries = np.asarray(layers.outputs)[starts[1:] - 1]
    sent, received = np.append(boundaries, 0), np.append(0, boundaries)
    freed = np.concatenate([own[a:b][::-1].cumsum()[::-1] - own[a:b] for a, b in pairwise(cuts)])
    working = GRADIENT_SHARE * layers.saved + np.where(redone, np.maximum(layers.saved - own, 0), 0)
    return Passes(
        activations=flow.peak(saved),
        outputs=flow.peak(sent),
        working=working + GATHERED_COPIES * layers.cp_gathered - freed,
        tp=total(layers.tp_forward * forwards + layers.tp_backward),
        pp=by_rank(sent + received).sum(0),  # what it received goes back as a gradient
        ep=total(layers.ep_forward * forwards + layers.ep_backward),
        cp=total(layers.cp_sent * (forwards + 2)),  # backward gathers again, and reduce-scatters
        exchanges=total(layers.exchanges) + by_rank(np.sign(sent) + np.sign(received)).sum(0),
        flops=total(flops * (forwards + 2)),
    )


@functools.lru_cache(maxsize=256)
def _in_flight(ranks: int, stages: int, micros: int) -> Numbers:
    """[ticks, stages]: the micro-batches between forward and backward."""
    ticks = pipeline_schedule(ranks, stages, micros, True)
    changes = np.zeros((len(ticks), stages))
    for change, tick in zip(changes, ticks, strict=True):
        for action in filter(None, tick):
            change[action.stage] = -1 if action.backward else 1
    return changes.cumsum(0)
