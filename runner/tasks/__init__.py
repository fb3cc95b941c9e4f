"""One module for each `task=`. A new module here is a new task, and `--help` lists it.

    '''`task=width`: print the model's width.'''

    TASK = Task(main=lambda request: print(request.config.model.hidden))

A module imports torch only once its `main` runs, so that `--help` and validation stay quick.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from runner.config.request import Request
from runner.config.schema import Config
from runner.config.task import Purpose


@dataclass(frozen=True)
class Task:
    """A task's module assigns this to `TASK`."""

    main: Callable[[Request], float | None]  # does the work, and may return a validation loss
    # Finds what is wrong with a request, without torch or a download.
    problems: Callable[[Request], Iterable[str]] = lambda request: ()
    purpose: Purpose = Purpose.OTHER
    output_key: str | None = None  # it names the path written, which points of a sweep can't share
    # For `api.run`: does the same as `main`, and returns the figures as a row of metrics.
    measure: Callable[[Request], dict[str, Any]] | None = None


def task_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def task_named(name: str) -> Task:
    task: Task = _module(name).TASK
    return task


def task_summary(name: str) -> str:
    """The first line of the module's docstring, after the "`task=NAME`: "."""
    return str(_module(name).__doc__).partition(": ")[2].splitlines()[0]


def with_task(config: Config, name: str) -> Config:
    """`config` as a command for the task `name`, whose purpose it carries from here on."""
    return config.for_task(name, task_named(name).purpose)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
