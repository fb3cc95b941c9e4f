"""Filling the report's template."""

import base64
import hashlib
import math
import time
from pathlib import Path

import jinja2

from runner.reporting import tables
from runner.reporting.curves import Curves, read_curves
from runner.reporting.panels import PHASES, panels_for
from runner.reporting.report.chart import SIDE, Chart, draw
from runner.reporting.summaries import Sweep

REPORT = "report.html"
# Shared out between the points, which keeps a wide sweep quick to read and its charts legible.
BYTES_READ = 2**24
BUCKETS = 800
FEWEST_BUCKETS, MOST_BUCKETS = 60, 200
COLOURS = 10  # in page.css; the settings after these are grey
BATCH_KEYS = ("train.global_batch", "train.rampup", "data.seq_len")


def render_report(sweep: Sweep) -> str:
    points, here = sweep.ranked, Path(__file__).parent
    x = "tokens" if set(BATCH_KEYS) & set(sweep.differing) else "step"
    buckets = max(FEWEST_BUCKETS, min(MOST_BUCKETS, BUCKETS // len(points)))
    curves = [
        read_curves(point.folder, x, point.validates_every, buckets, BYTES_READ // len(points))
        for point in points
    ]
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
        differences=tables.differences_table(sweep),
        shared=sweep.shared,
        number={point: index for index, point in enumerate(points)},
        colour={p: min(index, COLOURS) for index, group in enumerate(alike) for p in group},
        sections=_charts(sweep, curves, x),
        folded=PHASES,
        x=x,
        side=SIDE,
        share_read=min(curve.share_read for curve in curves),
        style=(here / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _charts(sweep: Sweep, curves: list[Curves], x: str) -> dict[str, list[Chart]]:
    ends = [point.latest.get(x, 0) for point in sweep.points]
    x_end = max([1, *filter(math.isfinite, ends)])
    nonzero = {  # a chart of nothing but zeros, such as no skipped step, says nothing
        key
        for curve in curves
        for key, buckets in curve.buckets.items()
        if any(bucket.low or bucket.high for bucket in buckets)
    }
    sections = {}
    for name, panels in panels_for(nonzero).items():
        charts = (
            draw(
                p, {i: c.buckets[p.key] for i, c in enumerate(curves) if p.key in c.buckets}, x_end
            )
            for p in panels
        )
        sections[name] = [chart for chart in charts if chart]
    return {name: charts for name, charts in sections.items() if charts}
