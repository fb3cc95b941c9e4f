"""Filling the report's template."""

import base64
import fnmatch
import hashlib
import math
import re
import time
from pathlib import Path

import jinja2

from runner.tracking.reports import tables
from runner.tracking.reports.chart import SIDE, Chart, draw
from runner.tracking.reports.comparisons import comparisons
from runner.tracking.reports.curves import CurveBin, Curves, read_curves
from runner.tracking.reports.panels import LAYERS, RANKS, TIMINGS, Panel, panels_for
from runner.tracking.reports.summaries import SweepSummary

REPORT = "report.html"
# Shared out between the points, which keeps a wide sweep quick to read and its charts legible.
BYTES_READ = 2**24
BINS = 800
FEWEST_BINS, MOST_BINS = 60, 200
COLOURS = 10  # in page.css; the settings after these are grey
BATCH_KEYS = ("train.global_batch", "train.rampup", "data.seq_len", "data.phases")
MOST_WITH_LAYERS = 8  # points whose layers are charted


def render_report(sweep: SweepSummary) -> str:
    sweep = sweep.for_sharing()
    points, here = sweep.ranked, Path(__file__).parent
    x = "tokens" if set(BATCH_KEYS) & set(sweep.differing) else "step"
    bins = max(FEWEST_BINS, min(MOST_BINS, BINS // len(points)))
    curves = [read_curves(point.folder, x, bins, BYTES_READ // len(points)) for point in points]
    x_end = max([1, *filter(math.isfinite, (point.latest.get(x, 0) for point in points))])
    by_layer = {p: found for p, c in zip(points, curves, strict=True) if (found := _by_layer(c))}
    # Seeds of one setting share a colour, unless there is only one setting.
    groups = sweep.seed_groups
    alike = [group.points for group in groups] if groups[1:] else [[p] for p in points]
    script = (here / "page.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(printable=tables.printable, spell=tables.spell)
    return environment.from_string((here / "page.html").read_text(encoding="utf-8")).render(
        sweep=sweep,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        tally=tables.tally(sweep),
        ranking=tables.points_table(sweep, points),
        seeds=tables.seeds_table(sweep),
        resized=tables.resizings(points),
        differences=tables.differences_table(sweep),
        number={point: index for index, point in enumerate(points)},
        colour={p: min(index, COLOURS) for index, group in enumerate(alike) for p in group},
        sections=_charts(curves, x_end),
        comparisons=comparisons(sweep),
        layers={p: _layer_charts(by_layer[p], x_end) for p in list(by_layer)[:MOST_WITH_LAYERS]},
        folded=TIMINGS,
        x=x,
        side=SIDE,
        share_read=min(curve.share_read for curve in curves),
        style=(here / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _charts(curves: list[Curves], x_end: float) -> dict[str, list[Chart]]:
    nonzero = {  # a chart of nothing but zeros, such as no skipped step, says nothing
        key
        for curve in curves
        for key, bins in curve.bins.items()
        if any(each.low or each.high for each in bins)
    }
    sizes = ({n for each in c.bins.get(RANKS, ()) for n in (each.low, each.high)} for c in curves)
    if all(len(of_one_run) < 2 for of_one_run in sizes):
        nonzero.discard(RANKS)
    sections = {}
    for name, panels in panels_for(nonzero).items():
        charts = (
            draw(p, {i: c.bins[p.key] for i, c in enumerate(curves) if p.key in c.bins}, x_end)
            for p in panels
        )
        sections[name] = [chart for chart in charts if chart]
    return {name: charts for name, charts in sections.items() if charts and name != LAYERS}


def _by_layer(curves: Curves) -> dict[str, dict[str, list[CurveBin]]]:
    """The curves of `layers/LAYER/KIND`, by kind and then by layer."""
    kinds: dict[str, dict[str, list[CurveBin]]] = {}
    for key in sorted(fnmatch.filter(curves.bins, "layers/*"), key=_depth):
        layer, _, kind = key.removeprefix("layers/").rpartition("/")
        kinds.setdefault(kind, {})[layer] = curves.bins[key]
    return kinds


def _depth(key: str) -> tuple[bool, list[str]]:
    """Sorts the embedding first, and blocks.10 after blocks.9."""
    return "embed" not in key, [
        part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", key)
    ]


def _layer_charts(
    kinds: dict[str, dict[str, list[CurveBin]]], x_end: float
) -> list[tuple[Chart, list[str]]]:
    """A chart for each kind, with the names of its lines."""
    charts = (
        (draw(Panel(kind, kind, "log"), dict(enumerate(layers.values())), x_end), list(layers))
        for kind, layers in kinds.items()
    )
    return [(chart, names) for chart, names in charts if chart]
