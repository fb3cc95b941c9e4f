"""The best settings for each layout, and the layouts in order."""

from collections.abc import Iterable

from runner.tools.plan.estimate import Estimate
from runner.tools.plan.hardware import usable_bytes


def fits(estimate: Estimate) -> bool:
    return sum(estimate.memory) <= usable_bytes(estimate.config)


def ranked(estimates: Iterable[Estimate]) -> list[Estimate]:
    """One for each size of the mesh: those that fit by their time, then the rest by memory."""
    best: dict[tuple[int, ...], Estimate] = {}
    for estimate in sorted(estimates, key=_merit):
        best.setdefault(tuple(estimate.config.parallel.axes.values()), estimate)
    return list(best.values())


def _merit(estimate: Estimate) -> tuple[bool, float]:
    """The sort key. The sort is stable, so ties go to the simplest settings, which come first."""
    return (False, estimate.seconds) if fits(estimate) else (True, sum(estimate.memory))
