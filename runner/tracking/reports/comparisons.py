"""A sweep's final losses: against each swept number, and against compute."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from runner.tracking.reports.chart import LARGEST, LOG_FROM_RATIO, SIDE, Axis, scientific, short
from runner.tracking.reports.summaries import SeedGroup, SweepSummary
from runner.tracking.reports.tables import spell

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


MOST_TICKS = 7
FAR_WORSE = 3  # a loss this many times the best is drawn at the top, so the rest stay legible


@dataclass(frozen=True)
class Dot:
    group: SeedGroup
    left: float  # in percent
    bottom: float
    text: str
    is_off_scale: bool


@dataclass(frozen=True)
class Comparison:
    title: str
    note: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    lines: list[tuple[str, str]]  # each one's label and SVG path


def comparisons(sweep: SweepSummary) -> list[Comparison]:
    charts = [*(_against_key(sweep, key) for key in sweep.columns), _against_compute(sweep)]
    return [chart for chart in charts if chart]


def _against_key(sweep: SweepSummary, key: str) -> Comparison | None:
    series = by_swept_number(sweep, key)
    outcomes = [outcome for found in series.values() for outcome in found]
    if not (losses := [o.loss for o in outcomes if abs(o.loss) < LARGEST]):
        return None
    values = sorted({outcome.x for outcome in outcomes})
    x = _around(values, log=values[0] > 1 / LARGEST and values[-1] / values[0] >= LOG_FROM_RATIO)
    best = min(losses)
    y = _around([loss for loss in losses if best <= 0 or loss <= FAR_WORSE * best], log=False)
    ticks = [(round(100 * x.share(value), 2), short(float(f"{value:.3g}"))) for value in values]
    lines = [
        (", ".join(f"{k}={spell(v)}" for k, v in setting), _path(x, y, ((o.x, o.loss) for o in on)))
        for setting, on in series.items()
    ]
    return Comparison(
        f"Final {sweep.measure} by {key}",
        "",
        f"{key}, log scale" if x.log else key,
        ticks if len(ticks) <= MOST_TICKS else x.ticks,
        y.ticks,
        [_dot(sweep, outcome, x, y) for outcome in outcomes],
        lines,
    )


def _against_compute(sweep: SweepSummary) -> Comparison | None:
    outcomes = by_compute(sweep)
    if not (rungs := ladder(outcomes)):
        return None
    law, x = PowerLaw.fit(rungs), _around([outcome.x for outcome in outcomes], log=True)
    ends = [(rung.x, law(rung.x)) for rung in (rungs[0], rungs[-1])]
    y = _around([*(rung.loss for rung in rungs), *(loss for _, loss in ends)], log=True)
    error = max(abs(law(rung.x) / rung.loss - 1) for rung in rungs)
    fit = f"loss = {law.coefficient:.4g} × C^{law.exponent:.4f}"
    return Comparison(
        f"Final {sweep.measure} by compute",
        "log scales",
        "C, training FLOPs",
        x.labelled_ticks(scientific),
        y.ticks,
        [_dot(sweep, outcome, x, y) for outcome in outcomes],
        [(f"{fit}, within {error:.1%} of the best at {len(rungs)} budgets", _path(x, y, ends))],
    )


def _around(values: Sequence[float], *, log: bool) -> Axis:
    low, high = min(values), max(values)
    if log:
        margin = max((high / low) ** 0.08, 1.001)
        return Axis(low / margin, high * margin, log=True)
    margin = max(0.1 * (high - low), 1e-4 * abs(high), 1 / LARGEST)
    return Axis(low - margin, high + margin)


def _height(y: Axis, loss: float) -> float:
    return min(y.share(loss), 1) if math.isfinite(loss) and loss > -LARGEST else 1


def _dot(sweep: SweepSummary, outcome: SettingResult, x: Axis, y: Axis) -> Dot:
    point, height = outcome.group.points[0], _height(y, outcome.loss)
    setting = " ".join(f"{key}={spell(point.value(key))}" for key in sweep.columns if key != "seed")
    left, bottom = round(100 * x.share(outcome.x), 2), round(100 * height, 2)
    return Dot(outcome.group, left, bottom, f"{setting}: {outcome.loss:.4f}", height == 1)


def _path(x: Axis, y: Axis, places: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(
        f"{round(SIDE * x.share(at))},{round(SIDE * (1 - _height(y, loss)))}" for at, loss in places
    )
