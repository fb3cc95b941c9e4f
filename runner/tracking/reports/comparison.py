"""The geometry of the charts that have a dot for each setting of a sweep."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runner.tracking.reports import scaling
from runner.tracking.reports.chart import LARGEST, LOG_FROM_RATIO, SIDE, Axis, scientific, short
from runner.tracking.reports.scaling import Outcome, PowerLaw
from runner.tracking.reports.summaries import SeedGroup, Sweep
from runner.tracking.reports.tables import spell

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


def comparisons(sweep: Sweep) -> list[Comparison]:
    charts = [*(_against_key(sweep, key) for key in sweep.columns), _against_compute(sweep)]
    return [chart for chart in charts if chart]


def _against_key(sweep: Sweep, key: str) -> Comparison | None:
    series = scaling.by_swept_number(sweep, key)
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


def _against_compute(sweep: Sweep) -> Comparison | None:
    outcomes = scaling.by_compute(sweep)
    if not (rungs := scaling.ladder(outcomes)):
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


def _dot(sweep: Sweep, outcome: Outcome, x: Axis, y: Axis) -> Dot:
    point, height = outcome.group.points[0], _height(y, outcome.loss)
    setting = " ".join(f"{key}={spell(point.value(key))}" for key in sweep.columns if key != "seed")
    left, bottom = round(100 * x.share(outcome.x), 2), round(100 * height, 2)
    return Dot(outcome.group, left, bottom, f"{setting}: {outcome.loss:.4f}", height == 1)


def _path(x: Axis, y: Axis, places: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(
        f"{round(SIDE * x.share(at))},{round(SIDE * (1 - _height(y, loss)))}" for at, loss in places
    )
