"""The pipeline schedule (1F1B and interleaved 1F1B), as plain data.

For 2 ranks with a stage each and 3 micro-batches, where F0 is micro-batch 0's forward pass:

    tick     0   1   2   3   4   5   6   7
    rank 0   F0  F1      B0  F2  B1      B2
    rank 1       F0  B0  F1  B1  F2  B2
"""

import functools
from collections import deque
from typing import NamedTuple


class Action(NamedTuple):
    """One pass of one micro-batch through one stage. Stage `s` lives on rank `s % ranks`."""

    backward: bool
    stage: int
    micro: int

    @property
    def successor(self) -> "Action":
        """The same pass on the stage that takes this one's result."""
        return Action(self.backward, self.stage + (-1 if self.backward else 1), self.micro)


@functools.lru_cache(maxsize=16)
def pipeline_schedule(
    ranks: int, stages: int, micros: int, train: bool
) -> list[list[Action | None]]:
    """What each rank does at each tick: 1F1B, interleaved when ranks have several stages.

    Results are handed over between ticks. As every rank reads the same table, all post their
    sends and receives in one global order, and so can't deadlock even on NCCL's single stream.
    """
    queues = [deque(_order(rank, ranks, stages // ranks, micros, train)) for rank in range(ranks)]
    ready = {Action(False, 0, micro) for micro in range(micros)}
    ticks = []
    while any(queues):
        tick = [queue.popleft() if queue and queue[0] in ready else None for queue in queues]
        assert any(tick), "the pipeline is stuck"
        for action in filter(None, tick):
            is_last_forward = not action.backward and action.stage == stages - 1
            ready.add(action._replace(backward=True) if is_last_forward else action.successor)
        ticks.append(tick)
    return ticks


def _order(rank: int, ranks: int, chunks: int, micros: int, train: bool) -> list[Action]:
    """One rank's actions: warm-up forwards, the 1F1B steady state, then cool-down backwards."""
    # Interleaving works on rounds of `ranks` micro-batches. We plan whole rounds and then drop
    # the micro-batches that don't exist, which serves any count.
    rounds = [range(first, first + ranks) for first in range(0, micros, ranks)]
    mine = range(rank, ranks * chunks, ranks)
    forwards = [Action(False, s, micro) for group in rounds for s in mine for micro in group]
    order = forwards
    if train:
        backwards = [
            Action(True, s, micro) for group in rounds for s in mine[::-1] for micro in group
        ]
        later_ranks = ranks - 1 - rank
        warmup = later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * ranks
        steady = list(zip(forwards[warmup:], backwards, strict=False))
        order = [
            *forwards[:warmup],
            *(a for pair in steady for a in pair),
            *backwards[len(steady) :],
        ]
    return [action for action in order if action.micro < micros]
