import itertools

import pytest

from runner.pipeline.schedule import Action, pipeline_schedule

pytestmark = pytest.mark.fast


def test_every_timetable_does_each_pass_once_after_its_input():
    for ranks, chunks, micros in itertools.product(range(1, 6), range(1, 4), range(1, 12)):
        stages = ranks * chunks
        ticks = pipeline_schedule(ranks, stages, micros, True)
        done = [(a, t, rank) for t, tick in enumerate(ticks) for rank, a in enumerate(tick) if a]
        when = {action: t for action, t, _ in done}
        assert len(done) == len(when) == 2 * stages * micros
        assert all(action.stage % ranks == rank for action, _, rank in done)
        for micro in range(micros):
            there = [when[Action(False, stage, micro)] for stage in range(stages)]
            back = [when[Action(True, stage, micro)] for stage in reversed(range(stages))]
            assert all(a < b for a, b in itertools.pairwise(there + back))
        for stage in range(stages):  # so that gradients add up in the same order on every layout
            order = [when[Action(True, stage, micro)] for micro in range(micros)]
            assert order == sorted(order)


def test_the_bubble_and_the_memory_are_those_of_1f1b():
    for ranks, chunks in itertools.product((2, 4), (1, 2, 3)):
        ticks = pipeline_schedule(ranks, ranks * chunks, 16, True)
        assert len(ticks) == 2 * 16 * chunks + 2 * (ranks - 1)
    first_rank = [tick[0] for tick in pipeline_schedule(4, 4, 16, True) if tick[0]]
    assert max(itertools.accumulate(-1 if a.backward else 1 for a in first_rank)) == 4
