"""Charts of each setting's final loss in a sweep: by each swept number, and by compute."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from runner.tracking.reports.chart import LARGEST, LOG_FROM_RATIO, SIDE, Axis, scientific, short
from runner.tracking.reports.summaries import SeedGroup, SweepSummary
from runner.tracking.reports.tables import spell

FEWEST_BUDGETS = 3
SAME_COMPUTE = 1.05  # runs within this factor have one budget, as those of an IsoFLOP sweep are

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
class ComparisonChart:
    title: str
    note: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    lines: list[tuple[str, str]]  # each one's label and SVG path


@dataclass(frozen=True)
class SettingResult:
    """Where a setting ended, as the mean over its seeds. The loss is NaN if it diverged."""

    group: SeedGroup
    x: float
    loss: float


def comparisons(sweep: SweepSummary) -> list[ComparisonChart]:
    charts = [*(_against_key(sweep, key) for key in sweep.columns), _against_compute(sweep)]
    return [chart for chart in charts if chart]


def _against_key(sweep: SweepSummary, key: str) -> ComparisonChart | None:
    series = _by_swept_number(sweep, key)
    results = [result for found in series.values() for result in found]
    if not (losses := [r.loss for r in results if abs(r.loss) < LARGEST]):
        return None
    values = sorted({result.x for result in results})
    x = _around(values, log=values[0] > 1 / LARGEST and values[-1] / values[0] >= LOG_FROM_RATIO)
    best = min(losses)
    y = _around([loss for loss in losses if best <= 0 or loss <= FAR_WORSE * best], log=False)
    ticks = [(round(100 * x.share(value), 2), short(float(f"{value:.3g}"))) for value in values]
    lines = [
        (", ".join(f"{k}={spell(v)}" for k, v in setting), _path(x, y, ((r.x, r.loss) for r in on)))
        for setting, on in series.items()
    ]
    return ComparisonChart(
        f"Final {sweep.measure} by {key}",
        "",
        f"{key}, log scale" if x.log else key,
        ticks if len(ticks) <= MOST_TICKS else x.ticks(),
        y.ticks(),
        [_dot(sweep, result, x, y) for result in results],
        lines,
    )


def _against_compute(sweep: SweepSummary) -> ComparisonChart | None:
    """With a power law through the best results, by least squares on the logarithms."""
    results = _by_compute(sweep)
    if not (best := _best_by_budget(results)):
        return None
    xs, ys = [math.log(each.x) for each in best], [math.log(each.loss) for each in best]
    exponent, intercept = statistics.linear_regression(xs, ys)
    coefficient = math.exp(intercept)
    fitted = [(each.x, coefficient * each.x**exponent) for each in best]
    error = max(abs(loss / each.loss - 1) for (_, loss), each in zip(fitted, best, strict=True))
    ends = fitted[0], fitted[-1]
    x = _around([result.x for result in results], log=True)
    y = _around([*(each.loss for each in best), *(loss for _, loss in ends)], log=True)
    fit = f"loss = {coefficient:.4g} × C^{exponent:.4f}"
    return ComparisonChart(
        f"Final {sweep.measure} by compute",
        "log scales",
        "C, training FLOPs",
        x.ticks(scientific),
        y.ticks(),
        [_dot(sweep, result, x, y) for result in results],
        [(f"{fit}, within {error:.1%} of the best at {len(best)} budgets", _path(x, y, ends))],
    )


def _by_swept_number(
    sweep: SweepSummary, key: str
) -> dict[tuple[tuple[str, Any], ...], list[SettingResult]]:
    """The results in order of `key`, for each setting of the other swept keys.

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
    if key == "seed" or len({r.x for results in series.values() for r in results}) < 2:
        return {}
    return {setting: sorted(found, key=lambda r: r.x) for setting, found in series.items()}


def _by_compute(sweep: SweepSummary) -> list[SettingResult]:
    """The results that logarithmic axes can show, in order of their training FLOPs."""
    results = (
        SettingResult(g, g.mean("flops"), g.mean(sweep.measure)) for g in sweep.finished_groups
    )
    shown = (r for r in results if 1 <= r.x < 1e40 and 1e-9 < r.loss < 1e9)
    return sorted(shown, key=lambda result: result.x)


def _best_by_budget(results: Sequence[SettingResult]) -> list[SettingResult]:
    """The best of `_by_compute` at each level of compute, if they are enough to fit a law to."""
    levels: list[list[SettingResult]] = []
    for result in results:
        if not levels or result.x > SAME_COMPUTE * levels[-1][0].x:
            levels.append([])
        levels[-1].append(result)
    best = [min(level, key=lambda result: result.loss) for level in levels]
    return best if len(best) >= FEWEST_BUDGETS and best[-1].x >= 2 * best[0].x else []


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < LARGEST


def _hashable(value: object) -> object:
    return str(value) if isinstance(value, list | dict) else value


def _around(values: Sequence[float], *, log: bool) -> Axis:
    low, high = min(values), max(values)
    if log:
        margin = max((high / low) ** 0.08, 1.001)
        return Axis(low / margin, high * margin, log=True)
    margin = max(0.1 * (high - low), 1e-4 * abs(high), 1 / LARGEST)
    return Axis(low - margin, high + margin)


def _height(y: Axis, loss: float) -> float:
    return min(y.share(loss), 1) if math.isfinite(loss) and loss > -LARGEST else 1


def _dot(sweep: SweepSummary, result: SettingResult, x: Axis, y: Axis) -> Dot:
    point, height = result.group.points[0], _height(y, result.loss)
    setting = " ".join(f"{key}={spell(point.value(key))}" for key in sweep.columns if key != "seed")
    left, bottom = round(100 * x.share(result.x), 2), round(100 * height, 2)
    return Dot(result.group, left, bottom, f"{setting}: {result.loss:.4f}", height == 1)


def _path(x: Axis, y: Axis, places: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(
        f"{round(SIDE * x.share(at))},{round(SIDE * (1 - _height(y, loss)))}" for at, loss in places
    )
