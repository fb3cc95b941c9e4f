"""A sweep's final losses: against each swept number, and against compute."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.tracking.reports.summaries import SeedGroup, SweepSummary

FEWEST_RUNGS = 3
SAME_COMPUTE = 1.05  # runs within this factor are one rung, as those of an IsoFLOP sweep are


@dataclass(frozen=True)
class SettingResult:
    """Where a setting ended, as the mean over its seeds. The loss is NaN if it diverged."""

    group: SeedGroup
    x: float
    loss: float


@dataclass(frozen=True)
class PowerLaw:
    """loss = coefficient × compute ^ exponent"""

    coefficient: float
    exponent: float

    @classmethod
    def fit(cls, rungs: Sequence[SettingResult]) -> "PowerLaw":
        """By least squares on the logarithms."""
        xs, ys = [math.log(rung.x) for rung in rungs], [math.log(rung.loss) for rung in rungs]
        slope, intercept = statistics.linear_regression(xs, ys)
        return cls(math.exp(intercept), slope)

    def __call__(self, compute: float) -> float:
        return self.coefficient * math.pow(compute, self.exponent)


def by_swept_number(
    sweep: SweepSummary, key: str
) -> dict[tuple[tuple[str, Any], ...], list[SettingResult]]:
    """The outcomes in order of `key`, for each setting of the other swept keys.

    It is empty unless `key` is a number with several values.
    """
    others = [other for other in sweep.columns if other not in (key, "seed")]
    series: dict[tuple[tuple[str, Any], ...], list[SettingResult]] = {}
    for group in sweep.finished_groups:
        point = group.points[0]
        if _is_number(value := point.value(key)):
            setting = tuple((other, _hashable(point.value(other))) for other in others)
            series.setdefault(setting, []).append(
                SettingResult(group, value, group.mean(sweep.measure))
            )
    if key == "seed" or len({o.x for outcomes in series.values() for o in outcomes}) < 2:
        return {}
    return {setting: sorted(found, key=lambda o: o.x) for setting, found in series.items()}


def by_compute(sweep: SweepSummary) -> list[SettingResult]:
    """The outcomes that logarithmic axes can show, in order of their training FLOPs."""
    outcomes = (
        SettingResult(g, g.mean("flops"), g.mean(sweep.measure)) for g in sweep.finished_groups
    )
    shown = (o for o in outcomes if 1 <= o.x < 1e40 and 1e-9 < o.loss < 1e9)
    return sorted(shown, key=lambda outcome: outcome.x)


def ladder(outcomes: Sequence[SettingResult]) -> list[SettingResult]:
    """The best of `by_compute` at each level of compute, if they are enough to fit a law to."""
    levels: list[list[SettingResult]] = []
    for outcome in outcomes:
        if not levels or outcome.x > SAME_COMPUTE * levels[-1][0].x:
            levels.append([])
        levels[-1].append(outcome)
    rungs = [min(level, key=lambda outcome: outcome.loss) for level in levels]
    return rungs if len(rungs) >= FEWEST_RUNGS and rungs[-1].x >= 2 * rungs[0].x else []


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


def _hashable(value: object) -> object:
    return str(value) if isinstance(value, list | dict) else value
