"""`task=dashboard`: a wandb workspace for the run or sweep in `run_dir`, or for a project."""

import logging
import shlex
from collections.abc import Iterator
from pathlib import Path

from runner.config import keys
from runner.config.request import Request
from runner.config.sharing import PublicView
from runner.config.task import Purpose
from runner.errors import InputError
from runner.tasks import Task, report
from runner.tracking.reports.dashboard import Dashboard, publish
from runner.tracking.reports.summaries import SweepSummary, collect_runs, run_dir_problems
from runner.tracking.reports.tables import printable

log = logging.getLogger(__name__)


def problems(request: Request) -> Iterator[str]:
    if request.is_given("run_dir"):
        yield from run_dir_problems(request)


def main(request: Request) -> None:
    public, run_dir = PublicView(keys.values(request.config)).values, Path(request.config.run_dir)
    labels = {name: public[f"wandb.{name}"] for name in ("group", "name")}
    wandb = request.config.wandb.model_copy(update=labels)
    sweep = None if any(run_dir_problems(request)) else collect_runs(run_dir)
    dashboard = Dashboard.of_sweep(wandb, sweep) if sweep else Dashboard.of_project(wandb)
    mode = wandb.chosen_mode
    if mode in ("auto", "online") and (url := publish(dashboard)):
        log.info("created the workspace %s", url)
        return
    if mode == "online":
        raise InputError("wandb has no credentials here; run `wandb login`")
    _explain_offline(
        dashboard, sweep, "has no credentials here" if mode == "auto" else f"is {mode}"
    )
    if sweep:
        log.info("Until then, the report has the same charts.")
        report.main(request)


def _explain_offline(dashboard: Dashboard, sweep: SweepSummary | None, why: str) -> None:
    log.info("No workspace was created: that takes wandb's server, and wandb %s.", why)
    log.info("In the project %s, it would chart", printable(dashboard.wandb.chosen_project))
    for name, panels in dashboard.sections.items():
        log.info("  %s: %s", name, printable(", ".join(panel.key for panel in panels)))
    log.info("Where the server can be reached, run")
    log.info("  wandb login")
    for runs in ("wandb/offline-run-*", "*/wandb/offline-run-*"):
        if sweep and any(sweep.folder.glob(runs)):
            log.info("  wandb sync %s/%s", shlex.quote(str(sweep.folder)), runs)
    log.info("and then this command again, with wandb.mode=online.")


TASK = Task(main, problems, Purpose.INSPECT)
