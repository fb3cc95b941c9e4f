"""The bubble and the micro-batches in flight, against the whole timetable and the textbook."""

import itertools

import numpy as np
import pytest

from runner.pipeline.schedule import pipeline_schedule
from runner.tools.plan.estimate import Flow

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_a_shortened_timetable_stands_for_the_whole_one(ranks):
    for chunks, micros in itertools.product([1, 2, 4], range(1, 5 * ranks + 2)):
        stages = ranks * chunks
        ticks = pipeline_schedule(ranks, stages, micros, True)
        sizes = np.random.default_rng(micros).integers(1, 100, stages)
        flow = Flow(ranks, stages, micros)
        for rank in range(ranks):
            actions = [tick[rank] for tick in ticks if tick[rank]]
            held = itertools.accumulate(sizes[a.stage] * (-1 if a.backward else 1) for a in actions)
            assert flow.peak(sizes)[rank] == max(held), (chunks, micros)
            assert flow.bubble == pytest.approx(1 - len(actions) / len(ticks)), (chunks, micros)


@pytest.mark.parametrize("chunks", [1, 3])
def test_whole_rounds_have_the_published_bubble(chunks):
    bubble = Flow(8, 8 * chunks, 192).bubble
    assert bubble / (1 - bubble) == pytest.approx((8 - 1) / (chunks * 192))
