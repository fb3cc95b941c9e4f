"""A sweep's tables on the console."""

import sys
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from runner.tracking.reports.summaries import Sweep
from runner.tracking.reports.tables import (
    Column,
    Table,
    points_table,
    printable,
    seeds_table,
    tally,
)

COLOURS = {"finished": "green", "running": "cyan", "failed": "bold red", "stopped": "yellow"}
# In a narrow terminal, in this order.
DISPENSABLE = ("test/loss", "valid/ema_loss", "FLOPs", "parameters", "job", "left")
PIPE_WIDTH = 10_000


def show_status(sweep: Sweep) -> None:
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
