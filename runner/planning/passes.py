"""What the forward and backward passes take on each rank of a pipeline."""

from dataclasses import dataclass

import numpy as np

from runner.planning.flow import Flow
from runner.planning.model_profile import Cuts, Numbers
from runner.planning.tracing import Usage


@dataclass(frozen=True)
class Passes:
    """For each pipeline rank: bytes at their peak, and what one micro-batch sends and costs."""

    activations: Numbers
    outputs: Numbers  # of stages, kept until their backward pass
    working: Numbers  # the gradients of the layer in backward, and what it has just recomputed
    freed: Numbers  # by the end of the first layer's backward pass
    tp: Numbers
    pp: Numbers
    ep: Numbers
    exchanges: Numbers
    flops: Numbers


def passes_of(usages: Numbers, flops: Numbers, cuts: Cuts, flow: Flow, recompute: bool) -> Passes:
    """From each layer's `usages` and the `flops` of its forward pass."""
    layers, starts = Usage(*usages.T), np.array(cuts[:-1])

    def by_rank(stages: Numbers) -> Numbers:
        return stages.reshape(-1, flow.ranks)

    def total(values: Numbers | float) -> Numbers:
        summed: Numbers = by_rank(np.add.reduceat(values, starts)).sum(0)
        return summed

    again = np.arange(len(usages)) < (len(usages) - 1) * recompute  # the head is never recomputed
    own = np.where(again, layers.inputs, layers.saved)
    shared = np.where(again, layers.inputs_handed_on, layers.saved_and_handed_on)
    saved = np.add.reduceat(own, starts) + np.maximum.reduceat(shared, starts)

    boundaries = np.asarray(layers.outputs)[starts[1:] - 1]
    sent, received = np.append(boundaries, 0), np.append(0, boundaries)
    working = by_rank(np.maximum.reduceat(layers.saved * (0.5 + again), starts)).max(0)
    return Passes(
        activations=flow.peak(saved),
        outputs=flow.peak(sent),
        working=working,
        freed=by_rank(np.maximum.reduceat(own, starts)).max(0),
        tp=total(layers.tp_forward * (1 + again) + layers.tp_backward),
        pp=by_rank(sent + received).sum(0),  # what it received goes back as a gradient
        ep=total(layers.ep_forward * (1 + again) + layers.ep_backward),
        exchanges=total(layers.exchanges) + by_rank(np.sign(sent) + np.sign(received)).sum(0),
        flops=total(flops * (3 + again)),
    )
