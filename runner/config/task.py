"""The record by which a module in `runner/tasks/` declares its task."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from runner.config.plugins import import_plugin, plugin_names
from runner.config.section import Needs

PACKAGE = "runner.tasks"


@dataclass(frozen=True)
class Task:
    """A task's module assigns this to `TASK`. Its functions take the `Request`."""

    main: Callable[[Any], float | None]  # does the work, and may return a validation loss
    problems: Callable[[Any], Iterable[str]]  # finds what is wrong, without torch or a download
    # For `api.run`: does the same as `main`, and returns the figures as a row of metrics.
    measure: Callable[[Any], dict[str, Any]] | None = None
    needs_weights: bool = False  # from a checkpoint or a pretrained model
    reads_data: bool = False
    optimizes: bool = False  # it takes optimizer steps
    owns_run_dir: bool = False  # it saves checkpoints there, also on a signal, and resumes
    replays_batches: bool = False  # it reads the batches that the run in run_dir trained on
    decodes: bool = False
    inspects_runs: bool = False  # it reads a run's or a sweep's folder, and builds no model
    submittable: bool = False  # launcher=slurm submits it
    cpu_only: bool = False  # its Slurm job is one process without GPUs

    @property
    def loads_weights(self) -> bool:
        return self.needs_weights or self.optimizes

    @property
    def runs_model(self) -> bool:
        return self.optimizes or self.decodes or (self.needs_weights and self.reads_data)


def task_names() -> list[str]:
    return plugin_names(PACKAGE)


@functools.cache
def task_named(name: str) -> Task:
    task: Task = import_plugin(PACKAGE, name).TASK
    return task


def needs_task(*names: str) -> Needs:
    """For the keys that belong to particular tasks."""
    return Needs(f"task={' or '.join(names)}", lambda config: config.task in names)
