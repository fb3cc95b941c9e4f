"""A wandb workspace with the report's charts, and panels that compare a sweep's points."""

import importlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runner.config.tracking import WandbConfig
from runner.errors import InputError, RunError
from runner.tracking.reports.panels import LAYERS, TIMINGS, USUAL_KEYS, Panel, panels_for
from runner.tracking.reports.summaries import SweepSummary
from runner.tracking.wandb_folder import WandbFolder
from runner.tracking.wandb_worker import SAMPLES_KEY

MOST_RUNS_DRAWN = 50
MOST_KEYS_COMPARED = 8


@dataclass(frozen=True)
class Dashboard:
    """What the workspace shows. Making one needs neither wandb nor its server."""

    wandb: WandbConfig
    sections: Mapping[str, list[Panel]]
    run_ids: list[str] = field(default_factory=list)  # for runs that no group holds together
    compared: list[str] = field(default_factory=list)  # config keys
    measure: str = "valid/loss"
    has_samples: bool = False

    @classmethod
    def of_project(cls, wandb: WandbConfig) -> "Dashboard":
        return cls(wandb, panels_for(USUAL_KEYS))

    @classmethod
    def of_sweep(cls, wandb: WandbConfig, sweep: SweepSummary) -> "Dashboard":
        """The project, entity and group are the runs' own, unless `wandb` names others."""
        public = sweep.for_sharing()  # the project and the entity are an address, and stay
        own = {
            name: (public if name in ("group", "name") else sweep).shared.get(f"wandb.{name}")
            for name in ("project", "entity", "group", "name")
            if getattr(wandb, name) is None
        }
        wandb = wandb.model_copy(update=own)
        folders = [WandbFolder(point.folder) for point in sweep.points]
        # Points that are under way may yet log what none has so far, such as a validation loss.
        done = all(point.state == "finished" for point in sweep.points)
        return cls(
            wandb,
            panels_for([*sweep.metric_keys, *(() if done else USUAL_KEYS)]),
            [] if wandb.group else [id for folder in folders if (id := folder.saved_id())],
            public.differing[:MOST_KEYS_COMPARED],
            sweep.measure if done else "valid/loss",
            any(folder.samples.exists() and folder.samples.stat().st_size for folder in folders),
        )


def publish(dashboard: Dashboard) -> str | None:
    """Save it as a new view and return its address, or None if there are no credentials."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        wandb.setup(wandb.Settings(mode="online", silent=True))
        if not wandb.login(prompt=False, verify=False):
            return None
        entity = dashboard.wandb.entity or os.environ.get("WANDB_ENTITY")
        if not (entity := entity or wandb.Api().default_entity):
            raise InputError("your wandb account has no default entity; set wandb.entity")
        url: str = _workspace(dashboard, entity).save().url
        return url
    except ModuleNotFoundError as error:
        raise InputError(
            f"task=dashboard needs {error.name}: pip install 'lockstep-runner[dashboard]'"
        ) from error
    except InputError:
        raise
    except Exception as error:  # wandb's errors have no base class in common
        raise RunError(f"wandb didn't save the workspace: {error}") from error
    finally:
        wandb.teardown()


def _workspace(dashboard: Dashboard, entity: str) -> Any:
    # By name, because this extra's annotations don't pass a strict check.
    wr = importlib.import_module("wandb_workspaces.reports.v2")
    ws = importlib.import_module("wandb_workspaces.workspaces")

    def line(panel: Panel) -> Any:
        return wr.LinePlot(title=panel.title, x="step", y=[panel.key], log_y=panel.scale == "log")

    sections = {name: list(map(line, panels)) for name, panels in dashboard.sections.items()}
    measure = wr.SummaryMetric(dashboard.measure)
    axes = [*map(wr.Config, dashboard.compared), measure]
    sections["Sweep comparison"] = [
        wr.BarPlot(title=f"Last {dashboard.measure}", metrics=[dashboard.measure]),
        wr.ParallelCoordinatesPlot(columns=[wr.ParallelCoordinatesPlotColumn(a) for a in axes]),
        wr.ScatterPlot(title="Loss and speed", x=wr.SummaryMetric("perf/tokens_per_s"), y=measure),
        wr.RunComparer(diff_only=True),
    ]
    if dashboard.has_samples:
        sections["Samples"] = [wr.MediaBrowser(media_keys=[SAMPLES_KEY])]

    title = dashboard.wandb.group or dashboard.wandb.name or ""
    title = re.sub(r"[^\w .,/-]", " ", title)  # a view's name may have no symbols
    return ws.Workspace(
        entity=entity,
        project=dashboard.wandb.chosen_project,
        name=f"Lockstep {title}".strip(),
        sections=[
            ws.Section(name, panels, is_open=name not in (TIMINGS, LAYERS))
            for name, panels in sections.items()
        ],
        settings=ws.WorkspaceSettings(x_axis="step", max_runs=MOST_RUNS_DRAWN),
        runset_settings=ws.RunsetSettings(filters=_filter(dashboard)),
    )


def _filter(dashboard: Dashboard) -> str:
    """wandb-workspaces rewrites it and parses it as Python, so names go in as escapes."""
    if group := dashboard.wandb.group:
        escaped = "".join(f"\\U{ord(character):08x}" for character in group)
        return f"Metric('Group') == '{escaped}'"
    return f"Metric('ID') in {dashboard.run_ids}" if dashboard.run_ids else ""
