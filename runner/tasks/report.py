"""`task=report`: `report.html` for the run or sweep in `run_dir`."""

import logging
from pathlib import Path

from runner.config.request import Request
from runner.config.task import Purpose
from runner.errors import InputError
from runner.files import write_atomically
from runner.tasks import Task
from runner.tracking.reports.page import REPORT, render_report
from runner.tracking.reports.summaries import collect_runs, run_dir_problems
from runner.tracking.reports.tables import printable

log = logging.getLogger(__name__)


def main(request: Request) -> None:
    run_dir = Path(request.config.run_dir)
    page = render_report(collect_runs(run_dir))
    # A colleague's run can be read but not written to.
    for path in (run_dir / REPORT, Path(f"{run_dir.resolve().name}.{REPORT}")):
        try:
            write_atomically(path, page)
        except OSError as error:
            log.warning("%s can't be written: %s", path, error.strerror)
        else:
            log.info("wrote %s", printable(path))
            return
    raise InputError("run task=report from a folder that can be written to")


TASK = Task(main, run_dir_problems, Purpose.INSPECT)
