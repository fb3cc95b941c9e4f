"""The tables that `task=status` and the report both show, and drawing them on the console."""

import fnmatch
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from runner.config import keys
from runner.tracking.reports.summaries import RunSummary, SeedGroup, SweepSummary, metric_keys

T = TypeVar("T")

LOSSES = ("train/loss", "valid/loss", "valid/ema_loss", "test/loss")
LONGEST_VALUE = 200

COLOURS = {"finished": "green", "running": "cyan", "failed": "bold red", "stopped": "yellow"}
# In a narrow terminal, in this order.
DISPENSABLE = ("test/loss", "valid/ema_loss", "FLOPs", "parameters", "job", "left")
PIPE_WIDTH = 10_000


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    numeric: bool = True


@dataclass(frozen=True)
class Table(Generic[T]):
    subjects: Sequence[T]  # one for each row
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
    if troubled := [point for point in sweep.points if point.cause]:
        console.print()
    for point in troubled:
        line = Text.assemble((point.state, COLOURS.get(point.state, "")), "  ")
        line.append(printable(f"{point.name}: {point.cause}"))
        if point.log and point.state == "failed":
            line.append(printable(f" (see {point.log})"), "dim")
        console.print(line, soft_wrap=True)


def points_table(sweep: SweepSummary, points: Sequence[RunSummary]) -> Table[RunSummary]:
    def metric(key: str, form: str) -> Callable[[RunSummary], str]:
        return lambda point: _number(point.latest.get(key), form)

    named = not all(point.swept for point in points)
    texts: dict[str, Callable[[RunSummary], str]] = {
        "run": lambda point: point.name if named else "",
        "task": lambda point: "" if point.trains else str(point.config["task"]),
        **{key: _value_of(key) for key in sweep.columns},
        "state": lambda point: point.state,
    }
    numbers: dict[str, Callable[[RunSummary], str]] = {
        "step": _progress,
        **{key: metric(key, ".4f") for key in _scores(sweep)},
        "parameters": metric("parameters", ",.0f"),
        "FLOPs": metric("flops", ".2e"),
        "tokens/s": metric("perf/tokens_per_s", ",.0f"),
        "left": _time_left,
        "restarts": lambda point: str(point.restarts),
        "job": lambda point: point.slurm_id or "",
    }
    return _table(points, texts, numbers)


def seeds_table(sweep: SweepSummary) -> Table[SeedGroup] | None:
    """None unless some points differ only in their seed."""
    if len(sweep.seed_groups) == len(sweep.points):
        return None

    def first(cell: Callable[[RunSummary], str]) -> Callable[[SeedGroup], str]:
        return lambda group: cell(group.points[0])

    def spread(key: str, form: str) -> Callable[[SeedGroup], str]:
        return lambda group: " ± ".join(
            _number(part, form) for part in group.spread(key) or () if part is not None
        )

    texts = {key: first(_value_of(key)) for key in sweep.columns if key != "seed"}
    numbers = {
        "seeds": _seeds,
        "step": _steps,
        **{key: spread(key, ".4f") for key in _scores(sweep)},
        "tokens/s": spread("perf/tokens_per_s", ",.0f"),
    }
    return _table(sweep.seed_groups, texts, numbers)


def differences_table(sweep: SweepSummary) -> Table[RunSummary]:
    texts = {key: _value_of(key) for key in sweep.differing}
    return _table(sweep.ranked, {"folder": lambda point: point.folder_name, **texts}, {})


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
    accuracies = sorted(fnmatch.filter(metric_keys(sweep.points), "eval/*/accuracy"))
    return list(dict.fromkeys([*LOSSES, sweep.measure, *accuracies]))


def _table(
    subjects: Sequence[T],
    texts: dict[str, Callable[[T], str]],
    numbers: dict[str, Callable[[T], str]],
) -> Table[T]:
    """Columns with nothing in them are left out."""
    columns = [
        Column(printable(title), [printable(cell(subject)) for subject in subjects], numeric)
        for cells, numeric in ((texts, False), (numbers, True))
        for title, cell in cells.items()
    ]
    return Table(subjects, [column for column in columns if any(column.cells)])


def _value_of(key: str) -> Callable[[RunSummary], str]:
    return lambda point: spell(point.value(key)) if point.config or point.swept else ""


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


def _fitted(table: Table[Any], console: Console) -> rich.table.Table:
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
