"""`task=status`: a table of the run or sweep in `run_dir`."""

from pathlib import Path

from runner.config.request import Request
from runner.config.task import Purpose
from runner.tasks import Task
from runner.tracking.reports.summaries import collect_runs, run_dir_problems
from runner.tracking.reports.tables import show_status


def main(request: Request) -> None:
    show_status(collect_runs(Path(request.config.run_dir)))


TASK = Task(main, run_dir_problems, Purpose.INSPECT)
