"""Which tasks there are, and the checks that come before any of them.

A task is a module of this package that is quick to import, and has two functions:
`problems(request)` yields what is wrong with the config, without torch or a download, and
`main(request)` does the work and may return a validation loss.
"""

import importlib
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.cli.arguments import CONFIG_DIR
from runner.config import keys
from runner.config.model import CODE_KEYS
from runner.config.references import is_reference
from runner.config.request import Request, parse, suggest
from runner.config.unused import unused_keys
from runner.errors import InputError
from runner.job.inheritance import inherit

log = logging.getLogger(__name__)

TASKS = (
    *("train", "eval", "verify", "prepare", "samples", "export", "generate", "serve"),
    *("status", "report", "dashboard", "plan"),
)
CODE_NAMING_KEYS = (*(f"model.{key}" for key in CODE_KEYS), "data.provider", "optim.name")


class Task(Protocol):
    def problems(self, request: Request) -> Iterable[str]: ...
    def main(self, request: Request) -> float | None: ...


def task_of(request: Request) -> Task:
    task: Task = importlib.import_module(f"runner.tasks.{request.config.task}")
    return task


def run(request: Request) -> float | None:
    for warning in unused_keys([request]):
        log.warning("%s", warning)
    return task_of(request).main(request)


def validate_composed(composed: DictConfig, overrides: Iterable[str]) -> Request:
    try:
        tree: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return validate(tree, overrides)


def validate(tree: Mapping[str, Any], overrides: Iterable[str]) -> Request:
    """The request that a composed config makes, or an error with all that is wrong with it."""
    tree = dict(tree)
    config_dir = tree.pop(CONFIG_DIR, None)
    request, bad_keys = parse(tree, overrides)
    if config_dir is not None:
        request = _find_code_beside_presets(request, Path(config_dir))
    request = request.replace({"run_dir": str(Path(request.config.run_dir).expanduser())})
    problems = list(bad_keys.values())
    if (task := request.config.task) not in TASKS:
        hint = suggest(task, TASKS) or f"; pick one of {', '.join(TASKS)}"
        raise InputError.listing([*problems, f"task={task} is not a task{hint}"])
    try:
        request, conflicts = inherit(request)
    except InputError as error:
        conflicts = [str(error)]
    between_keys = [*conflicts, *task_of(request).problems(request)]
    # A key that fell back to its default would make these say things that aren't so.
    problems += [text for text in between_keys if not any(f"{key}=" in text for key in bad_keys)]
    if problems:
        raise InputError.listing(problems)
    return request


def _find_code_beside_presets(request: Request, folder: Path) -> Request:
    """A file of code is looked for in `--config-dir`, but a typed one first where the user is."""
    found = {}
    for key, value in keys.values(request.config).items():
        if is_reference(value) and key in CODE_NAMING_KEYS:
            file = Path(value.rpartition(":")[0])
            typed_and_there = request.was_typed(key) and file.is_file()
            if file.suffix == ".py" and (folder / file).is_file() and not typed_and_there:
                found[key] = str(folder / value)
    return request.replace(found)
