"""The tables that `task=status` and the report both show, and drawing them on the console."""

import fnmatch
import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from runner.config import keys
from runner.tracking.reports.summaries import RunSummary, SeedGroup, SweepSummary
from runner.tracking.runs.records import JobRecords
from runner.tracking.starts import GPU_HOURS, RANK_HOURS

LOSSES = ("train/loss", "valid/loss", "valid/ema_loss", "test/loss")
LONGEST_VALUE = 200
HOURS = {GPU_HOURS: "GPU-hours", RANK_HOURS: "rank-hours"}
SIZES_IN_A_CELL, SIZES_IN_A_LINE = 4, 30

COLOURS = {"finished": "green", "running": "cyan", "failed": "bold red", "stopped": "yellow"}
# In a narrow terminal, in this order.
DISPENSABLE = (
    *("rank-hours", "test/loss", "valid/ema_loss", "FLOPs", "parameters"),
    *("job", "ranks", "left", "GPU-hours"),
)
PIPE_WIDTH = 10_000


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    numeric: bool = True


@dataclass(frozen=True)
class Table:
    subjects: Sequence[RunSummary | SeedGroup]  # one for each row
    columns: list[Column]


def show_status(sweep: SweepSummary) -> None:
    # Into a pipe, each point stays on one line however long that is.
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    console.print(f"{printable(sweep.folder)}: {tally(sweep)}\n", style="bold", soft_wrap=True)
    console.print(_fitted(points_table(sweep, sweep.points), console))
    if seeds := seeds_table(sweep):
        console.print("\nMean ± standard deviation over seeds, best first\n", style="bold")
        console.print(_fitted(seeds, console))
    troubled, resized = [point for point in sweep.points if point.cause], resizings(sweep.points)
    if troubled or resized:
        console.print()
    for point, sizes in resized.items():
        console.print(printable(f"resized  {point.name}: {sizes}"), soft_wrap=True)
    for point in sweep.points:
        for each in JobRecords.primary(point.folder).excluded_nodes():
            text = f"{point.name} leaves out node {each.node}: {each.cause}"
            console.print(printable(text), soft_wrap=True)
    for point in troubled:
        line = Text.assemble((point.state, COLOURS.get(point.state, "")), "  ")
        line.append(printable(f"{point.name}: {point.cause}"))
        if point.log and point.state == "failed":
            line.append(printable(f" (see {point.log})"), "dim")
        console.print(line, soft_wrap=True)


def points_table(sweep: SweepSummary, points: Sequence[RunSummary]) -> Table:
    named, scores = not all(point.swept for point in points), _scores(sweep)
    texts = [
        {
            "run": point.name if named else "",
            "task": "" if point.trains else str(point.config["task"]),
            **_settings(point, sweep.columns),
            "state": point.state,
        }
        for point in points
    ]
    numbers = [
        {
            "step": _progress(point),
            **{key: _number(point.latest.get(key), ".4f") for key in scores},
            "parameters": _number(point.latest.get("parameters"), ",.0f"),
            "FLOPs": _number(point.latest.get("flops"), ".2e"),
            "tokens/s": _number(point.latest.get("perf/tokens_per_s"), ",.0f"),
            "left": _time_left(point),
            "ranks": _sizes(point, SIZES_IN_A_CELL),
            **{title: _hours(point.hours.get(key)) for key, title in HOURS.items()},
            "restarts": str(point.restarts),
            "job": point.slurm_id or "",
        }
        for point in points
    ]
    return Table(points, _columns(texts, numeric=False) + _columns(numbers, numeric=True))


def seeds_table(sweep: SweepSummary) -> Table | None:
    """None unless some points differ only in their seed."""
    if len(groups := sweep.seed_groups) == len(sweep.points):
        return None
    others, scores = [key for key in sweep.columns if key != "seed"], _scores(sweep)
    texts = [_settings(group.points[0], others) for group in groups]
    numbers = [
        {
            "seeds": _seeds(group),
            "step": _steps(group),
            **{key: _spread(group, key, ".4f") for key in scores},
            "tokens/s": _spread(group, "perf/tokens_per_s", ",.0f"),
        }
        for group in groups
    ]
    return Table(groups, _columns(texts, numeric=False) + _columns(numbers, numeric=True))


def differences_table(sweep: SweepSummary) -> Table:
    rows = [{"folder": p.folder_name, **_settings(p, sweep.differing)} for p in sweep.ranked]
    return Table(sweep.ranked, _columns(rows, numeric=False))


def resizings(points: Sequence[RunSummary]) -> dict[RunSummary, str]:
    """For each run whose size has changed, a line such as "64→56→64 ranks, 812 GPU-hours"."""
    return {
        point: f"{_sizes(point, SIZES_IN_A_LINE)} ranks, {_hours(hours)} {HOURS[key]}"
        for point in points
        for key, hours in point.hours.items()
        if len(point.sizes) > 1
    }


def tally(sweep: SweepSummary) -> str:
    states = Counter(point.state for point in sweep.points)
    return ", ".join(f"{count} {state}" for state, count in states.most_common())


def spell(value: Any) -> str:
    """A config value as it would be typed."""
    text = f"{value:.12g}" if isinstance(value, float) else keys.spell("", value)[1:]
    return printable(text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…")


def printable(text: object) -> str:
    """`text` with escapes for control characters, and for those that can't be encoded."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _scores(sweep: SweepSummary) -> list[str]:
    globs = ("eval/*/accuracy", "eval/*/exact_match")
    accuracies = sorted(key for glob in globs for key in fnmatch.filter(sweep.metric_keys, glob))
    return list(dict.fromkeys([*LOSSES, sweep.measure, *accuracies]))


def _columns(rows: list[dict[str, str]], *, numeric: bool) -> list[Column]:
    """Columns with nothing in them are left out."""
    cells = {title: [printable(row[title]) for row in rows] for title in rows[0]}
    return [Column(printable(title), each, numeric) for title, each in cells.items() if any(each)]


def _settings(point: RunSummary, names: Iterable[str]) -> dict[str, str]:
    return {key: spell(point.value(key)) if point.config or point.swept else "" for key in names}


def _spread(group: SeedGroup, key: str, form: str) -> str:
    return " ± ".join(_number(part, form) for part in group.spread(key) or () if part is not None)


def _number(value: float | None, form: str) -> str:
    if value is None:
        return ""
    return format(value, form if abs(value) < 1e12 else ".2e") if math.isfinite(value) else "nan"


def _progress(point: RunSummary) -> str:
    if not point.trains:
        return ""
    if not point.last_step or point.step > point.last_step:  # its real length wasn't recorded
        return f"{point.step:,}"
    return f"{point.step:,}/{point.last_step:,}"


def _sizes(point: RunSummary, most: int) -> str:
    sizes = list(map(str, point.sizes))
    return "→".join(sizes if len(sizes) <= most else [sizes[0], "…", *sizes[2 - most :]])


def _hours(hours: float | None) -> str:
    return _number(hours, ",.0f" if hours and hours >= 100 else ".2f")


def _time_left(point: RunSummary) -> str:
    steps = (point.last_step or 0) - point.step
    seconds = steps * point.latest.get("perf/step_s", math.nan)
    if point.state != "running" or not 0 < seconds < math.inf:
        return ""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _seeds(group: SeedGroup) -> str:
    counted, size = len(group.counted), len(group.points)
    return str(size) if counted == size else f"{counted} of {size}"


def _steps(group: SeedGroup) -> str:
    steps = sorted({point.step for point in group.counted})
    return "–".join(f"{step:,}" for step in steps[:1] + steps[1:][-1:])


def _fitted(table: Table, console: Console) -> rich.table.Table:
    """The table, less the dispensable columns for which the terminal has no room."""
    columns, unbounded = table.columns, console.options.update_width(PIPE_WIDTH)
    for title in DISPENSABLE if sys.stdout.isatty() else ():
        if console.measure(_drawn(columns), options=unbounded).maximum > console.width:
            columns = [column for column in columns if column.title != title]
    return _drawn(columns)


def _drawn(columns: list[Column]) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    texts = []
    for column in columns:
        drawn.add_column(
            Text(column.title), justify="right" if column.numeric else "left", overflow="fold"
        )
        colours = COLOURS if column.title == "state" else {}
        texts.append([Text(cell, colours.get(cell, "")) for cell in column.cells])
    for cells in zip(*texts, strict=True):
        drawn.add_row(*cells)
    return drawn
