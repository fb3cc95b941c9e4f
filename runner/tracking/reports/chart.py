"""The geometry of a line chart: axes with round ticks, and curves as SVG paths."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from runner.tracking.reports.curves import CurveBin
from runner.tracking.reports.panels import Panel

SIDE = 10_000  # of the square that curves are drawn in, and that the page stretches
LOG_FROM_RATIO = 8
MOST_CURVES_WITH_BANDS = 3
LARGEST = 1e100  # so that no sum or difference overflows


def short(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e15:
            return f"{value / size:.6g}{suffix}"
    if 0 < abs(value) < 1e-3:
        return scientific(value)
    return f"{value:.6g}"


def scientific(value: float) -> str:
    digits, _, power = f"{value:.5e}".partition("e")
    return f"{float(digits):g}e{int(power)}"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool = False

    def share(self, value: float) -> float:
        """How far along the axis `value` lies."""
        if self.log:
            return math.log(max(value, self.low / 2) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self, label: Callable[[float], str] = short) -> list[tuple[float, str]]:
        """Each as a percentage of the axis, with its label."""
        if self.log and self.high / self.low >= LOG_FROM_RATIO:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if len(powers) <= 4 else (1,)
            values = [f * 10.0**power for power in powers[:: len(powers) // 8 + 1] for f in factors]
        else:
            rough = (self.high - self.low) / 7
            power = 10.0 ** math.floor(math.log10(rough))
            gap = next(f * power for f in (1, 2, 5, 10) if f * power >= rough)
            values = [(math.floor(self.low / gap) + index) * gap for index in range(10)]
        inside = [value for value in values if self.low <= value <= self.high]
        return [(round(100 * self.share(value), 2), label(value)) for value in inside]


@dataclass(frozen=True)
class Line:
    number: int  # of its point, or of its layer
    path: str
    band: str  # between the least and the greatest values that the path averages
    spikes: str  # upright strokes to the values that the average would hide
    dotted: bool


@dataclass(frozen=True)
class Chart:
    panel: Panel
    x: Axis
    y: Axis
    lines: list[Line]


def draw(panel: Panel, curves: Mapping[int, Sequence[CurveBin]], x_end: float) -> Chart | None:
    """None if no curve has a finite value."""
    banded = len(curves) <= MOST_CURVES_WITH_BANDS
    shows_spikes = panel.scale == "loss" or panel.key == "train/grad_norm"
    spikes = {number: _spikes(curve if shows_spikes else []) for number, curve in curves.items()}
    values = [
        [v for b in bins if _shows(b) for v in ((b.mean, b.low, b.high) if banded else [b.mean])]
        + [b.high for b in spikes[number] if _shows(b)]
        for number, bins in curves.items()
    ]
    if not any(values):
        return None
    x, y = Axis(0, x_end), _y_axis(panel, [curve for curve in values if curve])

    def place(at: float, value: float) -> str:
        height = min(max(y.share(value), -10), 10)
        return f"{round(SIDE * x.share(at))},{round(SIDE * (1 - height))}"

    lines = []
    for number, bins in curves.items():
        stretches = [list(run) for shows, run in itertools.groupby(bins, _shows) if shows]
        # `h0` makes a stretch of one bin show as a dot.
        path = "".join(f"M{' '.join(place(b.x, b.mean) for b in run)}h0" for run in stretches)
        band = "".join(
            f"M{' '.join(place(b.x, b.high) for b in run)} "
            f"{' '.join(place(b.x, b.low) for b in reversed(run))}z"
            for run in stretches
            if banded and any(b.low < b.high for b in run)
        )
        strokes = "".join(
            f"M{place(b.x, b.mean)} {place(b.x, b.high if _shows(b) and not b.has_gap else y.high)}"
            for b in spikes[number]
        )
        lines.append(
            Line(number, path, band, strokes, dotted=all(len(run) == 1 for run in stretches))
        )
    return Chart(panel, x, y, lines)


def _shows(each: CurveBin) -> bool:
    return abs(each.low) < LARGEST and abs(each.high) < LARGEST


def _spikes(bins: Sequence[CurveBin]) -> list[CurveBin]:
    """Those with a value that isn't finite, or that is far above the curve for its noise."""
    finite = [each for each in bins if math.isfinite(each.mean)]
    noise = statistics.median([each.high - each.low for each in finite] or [0])
    return [
        each
        for before, each in zip([*finite[:1], *finite], finite, strict=False)
        if each.has_gap or each.high > max(before.mean, each.mean) + 1.5 * noise
    ]


def _y_axis(panel: Panel, curves: Sequence[Sequence[float]]) -> Axis:
    low, high = min(map(min, curves)), max(map(max, curves))
    if panel.scale == "loss" and low > 0:
        usual_start, worst_best = statistics.median_low(map(max, curves)), max(map(min, curves))
        high = min(high, 1.25 * max(usual_start, worst_best))
    if panel.scale != "zero" and low > 1 / LARGEST and high / low >= LOG_FROM_RATIO:
        return Axis(low / 1.1, high * 1.1, log=True)
    if panel.scale != "loss":
        low = min(low, 0)
    margin = max(0.05 * (high - low), 1e-3 * abs(high))
    margin = margin if margin > 1 / LARGEST else 1
    return Axis(low - margin if low else 0, high + margin)
