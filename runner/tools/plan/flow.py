"""How micro-batches flow through a pipeline, read from the schedule that training uses."""

import functools
from dataclasses import dataclass

import numpy as np

from runner.pipeline.schedule import pipeline_schedule
from runner.tools.plan.model_profile import Numbers


@dataclass(frozen=True)
class Flow:
    ranks: int
    bubble: float  # the share of a step for which a rank has nothing to do
    in_flight: Numbers  # [ticks, stages]: the micro-batches between forward and backward

    @classmethod
    def of(cls, ranks: int, stages: int, micros: int) -> "Flow":
        # Once the pipeline is full, each further round of micro-batches repeats the one before.
        few = min(micros, ranks if stages == ranks else 2 * ranks + micros % ranks)
        in_flight = _in_flight(ranks, stages, few)
        passes = 2 * stages // ranks  # of one micro-batch on one rank
        ticks = len(in_flight) + passes * (micros - few)
        return cls(ranks, 1 - passes * micros / ticks, in_flight)

    def peak(self, sizes: Numbers) -> Numbers:
        """The most that each rank holds at once, if a stage keeps `sizes` for each micro-batch."""
        held = (self.in_flight * sizes).reshape(len(self.in_flight), -1, self.ranks)
        most: Numbers = held.sum(1).max(0)
        return most


@functools.lru_cache(maxsize=256)
def _in_flight(ranks: int, stages: int, micros: int) -> Numbers:
    ticks = pipeline_schedule(ranks, stages, micros, True)
    changes = np.zeros((len(ticks), stages))
    for change, tick in zip(changes, ticks, strict=True):
        for action in filter(None, tick):
            change[action.stage] = -1 if action.backward else 1
    return changes.cumsum(0)
