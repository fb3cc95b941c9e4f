"""From a composed config to a validated request, or to one error that lists all its problems."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.cli.arguments import CONFIG_DIR
from runner.config import keys
from runner.config.declarations import keys_with
from runner.config.references import is_reference
from runner.config.request import Request, parse, suggest
from runner.config.schema import Config
from runner.config.section import CODE
from runner.config.task import task_names
from runner.errors import InputError
from runner.job.inheritance import inherit

log = logging.getLogger(__name__)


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
    if (task := request.config.task) not in (tasks := task_names()):
        hint = suggest(task, tasks) or f"; pick one of {', '.join(tasks)}"
        raise InputError.listing([*problems, f"task={task} is not a task{hint}"])
    try:
        request, conflicts = inherit(request)
    except InputError as error:
        conflicts = [str(error)]
    between_keys = [*conflicts, *request.task.problems(request)]
    # A key that fell back to its default would make these say things that aren't so.
    problems += [text for text in between_keys if not any(f"{key}=" in text for key in bad_keys)]
    if problems:
        raise InputError.listing(problems)
    return request


def _find_code_beside_presets(request: Request, folder: Path) -> Request:
    """A file of code is looked for in `--config-dir`, but a typed one first where the user is."""
    found = {}
    for key, value in keys.values(request.config).items():
        if is_reference(value) and key in keys_with(CODE, Config):
            file = Path(value.rpartition(":")[0])
            typed_and_there = request.was_typed(key) and file.is_file()
            if file.suffix == ".py" and (folder / file).is_file() and not typed_and_there:
                found[key] = str(folder / value)
    return request.replace(found)
