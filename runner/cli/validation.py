"""From a composed config to a validated request, or to one error that lists all its problems."""

import contextlib
import copy
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.cli.arguments import escape_interpolations
from runner.cli.origins import environment_expressions, preset_keys, typed_keys
from runner.cli.run_dir import run_dir_as_written
from runner.config import keys
from runner.config.references import map_references
from runner.config.request import Request, parse, suggest
from runner.config.rules import limit_problems
from runner.errors import InputError
from runner.resolve.stored import inherit
from runner.tasks import task_named, task_names, with_task

CONFIG_DIR = "config_dir"  # the key that carries `--config-dir` into the composed config


def unresolved(composed: DictConfig) -> dict[str, Any]:
    """The config as plain values, without the `hydra` node and with interpolations as written."""
    tree: Any = OmegaConf.to_container(composed)
    if "run_dir" in tree:
        tree["run_dir"] = run_dir_as_written(tree["run_dir"])
    return {name: value for name, value in tree.items() if name != "hydra"}


def validate_composed(
    composed: DictConfig, written: Mapping[str, Any], overrides: Sequence[str]
) -> Request:
    """`written` is `unresolved(composed)`."""
    in_presets, tree = preset_keys(overrides), _interpolated(composed, written)
    if any("${" in str(value) for name, value in written.items() if name != "run_dir"):
        # An interpolation must see the inherited values, as in `${calc:optim.lr/10}` on a resume.
        request, _ = _layered(tree, overrides, in_presets)
        values, before = keys.values(request.config), keys.flatten(tree)
        if changed := [key for key in request.inherited if values[key] != before.get(key)]:
            composed = copy.deepcopy(composed)  # which the points of a sweep share
            for key in changed:
                OmegaConf.update(composed, key, _escaped(values[key]), merge=False, force_add=True)
            tree = _interpolated(composed, written)
    return validate(tree, overrides, in_presets)


def _interpolated(composed: DictConfig, written: Mapping[str, Any]) -> dict[str, Any]:
    """Only the sections that need it go through OmegaConf, which is slow."""
    tree = dict(written)
    recorded = tree.pop("from_environment", {})  # by a run whose config.yaml this is
    with naming_the_key():
        for name in tree:
            if name == "run_dir" or re.search(r"\$\{|\?\?\?", str(tree[name])):
                tree[name] = composed[name]
            if OmegaConf.is_config(tree[name]):
                tree[name] = OmegaConf.to_container(tree[name], resolve=True, throw_on_missing=True)
    if isinstance(recorded, dict):  # validation reports any other type
        recorded = recorded | environment_expressions(written)
    return tree | {"from_environment": recorded}


def _escaped(value: Any) -> Any:
    """A stored value is text, even where it reads as an interpolation."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return escape_interpolations(value) if isinstance(value, str) else value


@contextlib.contextmanager
def naming_the_key() -> Iterator[None]:
    """Turn a failed interpolation or a missing value into an error that names its key."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def validate(
    tree: Mapping[str, Any], overrides: Sequence[str], in_presets: frozenset[str] = frozenset()
) -> Request:
    """The request that a composed config makes, or an error with all that is wrong with it."""
    request, problems = _layered(tree, overrides, in_presets, check=True)
    if problems:
        raise InputError.listing(problems)
    return request


def _layered(
    tree: Mapping[str, Any],
    overrides: Sequence[str],
    in_presets: frozenset[str],
    *,
    check: bool = False,
) -> tuple[Request, list[str]]:
    """The request with what it inherits, and its problems. With `check`, the task's too."""
    tree = dict(tree)
    config_dir = tree.pop(CONFIG_DIR, None)
    request, bad_keys = parse(tree, typed_keys(overrides), in_presets)
    if config_dir is not None:
        request = _find_code_beside_presets(request, Path(config_dir))
    if (run_dir := str(Path(request.config.run_dir).expanduser())) != request.config.run_dir:
        request = request.replace({"run_dir": run_dir})
    problems = list(bad_keys.values())
    if (task := request.config.task) not in (tasks := task_names()):
        hint = suggest(task, tasks) or f"; pick one of {', '.join(tasks)}"
        raise InputError.listing([*problems, f"task={task} is not a task{hint}"])
    request = replace(request, config=with_task(request.config, task))
    if too_large := list(limit_problems(request.config)):  # the other checks could take hours
        raise InputError.listing([*problems, *too_large])
    try:
        request, conflicts = inherit(request)
    except InputError as error:
        conflicts = [str(error)]
    if too_large := list(limit_problems(request.config)):  # now among the inherited values
        raise InputError.listing([*problems, *too_large])
    between_keys = [*conflicts, *(task_named(task).problems(request) if check else ())]
    # A key that fell back to its default would make these checks report false problems.
    problems += [text for text in between_keys if not any(f"{key}=" in text for key in bad_keys)]
    return request, problems


def _find_code_beside_presets(request: Request, folder: Path) -> Request:
    """Look for files of code in `--config-dir`. A typed path tries the current folder first."""

    def located(key: str, reference: str) -> str:
        file = Path(reference.rpartition(":")[0])
        typed_and_there = request.was_typed(key) and file.is_file()
        is_beside = file.suffix == ".py" and (folder / file).is_file() and not typed_and_there
        return str(folder / reference) if is_beside else reference

    values = keys.values(request.config)
    return request.replace(
        {
            key: map_references(values[key], functools.partial(located, key))
            for key in keys.naming_code(values)
        }
    )
