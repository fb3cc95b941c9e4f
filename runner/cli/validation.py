"""From a composed config to a validated request, or to one error that lists all its problems.

Hydra's config doesn't say which keys the command line, a preset or the environment set, so that is
worked out here. The request then gets its task's purpose, what it inherits (`resolve/`), and its
task's checks.
"""

import contextlib
import copy
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.defaults_list import create_defaults_list
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.cli.arguments import escape_interpolations
from runner.cli.config_files import BUILT_IN
from runner.cli.run_dir import run_dir_as_written
from runner.config import keys
from runner.config.request import Request, parse, suggest
from runner.config.rules import limit_problems
from runner.errors import InputError
from runner.resolve.stored import inherit
from runner.tasks import task_named, task_names, with_task

CONFIG_DIR = "config_dir"  # the key that carries `--config-dir` into the composed config
# Choosing an option of one of these sets `GROUP.name`.
GROUPS = ("model", "objective", "ddp", "precision", "launcher")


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
    in_presets, tree = _preset_keys(overrides), _interpolated(composed, written)
    if any("${" in str(value) for name, value in written.items() if name != "run_dir"):
        # An interpolation must see the inherited values, as in `${calc:optim.lr/10}` on a resume.
        request, _, _ = _layered(tree, overrides, in_presets)
        values, before = keys.values(request.config), keys.flatten(tree)
        if changed := [key for key in request.inherited if values[key] != before.get(key)]:
            composed = copy.deepcopy(composed)  # which the points of a sweep share
            for key in changed:
                # A stored value is text, even where it reads as an interpolation.
                value = keys.map_texts(values[key], escape_interpolations)
                OmegaConf.update(composed, key, value, merge=False, force_add=True)
            tree = _interpolated(composed, written)
    return validate(tree, overrides, in_presets)


def validate(
    tree: Mapping[str, Any], overrides: Sequence[str], in_presets: frozenset[str] = frozenset()
) -> Request:
    """The request that a composed config makes, or an error with all that is wrong with it."""
    request, bad_keys, conflicts = _layered(tree, overrides, in_presets)
    between_keys = [*conflicts, *task_named(request.config.task).problems(request)]
    # A key that fell back to its default would make these checks report false problems.
    real = [text for text in between_keys if not any(f"{key}=" in text for key in bad_keys)]
    if problems := [*bad_keys.values(), *real]:
        raise InputError.listing(problems)
    return request


@contextlib.contextmanager
def naming_the_key() -> Iterator[None]:
    """Turn a failed interpolation or a missing value into an error that names its key."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _layered(
    tree: Mapping[str, Any], overrides: Sequence[str], in_presets: frozenset[str]
) -> tuple[Request, dict[str, str], list[str]]:
    """The request with what it inherits, each bad key's problem, and the stored keys' conflicts."""
    tree = dict(tree)
    config_dir = tree.pop(CONFIG_DIR, None)
    request, bad_keys = parse(tree, _typed_keys(overrides), in_presets)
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
    return request, bad_keys, conflicts


def _find_code_beside_presets(request: Request, folder: Path) -> Request:
    """Look for files of code in `--config-dir`. A typed path tries the current folder first."""

    def located(key: str, reference: str) -> str:
        file = Path(reference.rpartition(":")[0])
        typed_and_there = request.was_typed(key) and file.is_file()
        is_beside = file.suffix == ".py" and (folder / file).is_file() and not typed_and_there
        return str(folder / reference) if is_beside else reference

    return request.replace(keys.moved_code(request.config, located))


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
        recorded = recorded | _environment_expressions(written)
    return tree | {"from_environment": recorded}


def _typed_keys(overrides: Iterable[str]) -> frozenset[str]:
    """`optim={lr:1}` sets `optim.lr`, and `ddp=fsdp` sets `ddp.name`."""
    found: set[str] = set()
    for override in overrides:
        key, _, text = override.lstrip("+~").partition("=")
        value = text.startswith("{") and OverridesParser.create().parse_override(override).value()
        if isinstance(value, dict):
            found |= _entries({key: value}).keys()
        else:
            found.add(f"{key}.name" if key in GROUPS else key)
    return frozenset(found)


def _preset_keys(overrides: Sequence[str]) -> frozenset[str]:
    """The keys that the config files of this command set, whatever values they give them."""
    loader, hydra = GlobalHydra.instance().config_loader(), HydraConfig.get()
    own: Any = OmegaConf.to_container(hydra.overrides.hydra)  # as `hydra.searchpath`
    picks = [
        override
        for override in overrides
        if re.split("[=@]", override.lstrip("+~"))[0] not in keys.NAMES
    ]
    return _keys_in_files(loader, hydra.job.config_name, (*own, *picks))


@functools.lru_cache(maxsize=64)  # the points of a sweep mostly share their files
def _keys_in_files(loader: Any, primary: str, overrides: tuple[str, ...]) -> frozenset[str]:
    parsed, files = loader._parse_overrides_and_create_caching_repo(primary, list(overrides))
    composed = create_defaults_list(files, primary, parsed, prepend_hydra=True, skip_missing=True)
    found = {f"{group}.name" for group in GROUPS if group in composed.overrides.override_choices}
    for entry in composed.defaults:
        if (entry.package or "").partition(".")[0] == "hydra":
            continue
        file = files.load_config(entry.config_path)
        if not _holds_defaults(file.path, str(entry.config_path)):
            tree: Any = OmegaConf.to_container(file.config)
            found |= _entries({entry.package: tree} if entry.package else tree).keys()
    return frozenset(found)


def _holds_defaults(source: str, name: str) -> bool:
    """The schema, a family's keys and our own files outside `exp/` are defaults, not presets."""
    is_ours = source == f"file://{BUILT_IN}" and not name.startswith("exp/")
    return is_ours or (
        source.startswith("structured:") and name.split("/")[0] in ("schema", "model")
    )


def _environment_expressions(written: Mapping[str, Any]) -> dict[str, str]:
    """The keys whose values come from the environment, even through other keys, as written."""
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in _entries(written).items()
        if "${" in str(value) and not key.startswith("from_environment.")
    }
    found: dict[str, str] = {}
    sources = ["oc.env", "job.env_set"]
    while new := {k: t for k, t in texts.items() if k not in found and _reads_any(t, sources)}:
        found |= new
        sources = list(new)
    return found


def _reads_any(text: str, names: Sequence[str]) -> bool:
    """Whether an interpolation may read one of `names`: in full, relatively, or in its section."""
    words = {word.strip(".") for word in re.findall(r"[\w.-]+", text[text.index("${") :])}
    words |= {part for word in words for part in word.split("-")}  # as in ${calc:vars.a-1}
    return any(
        f".{word}." in f".{name}." or word.startswith(f"{name}.")
        for word in words
        for name in names
    )


def _entries(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """As `keys.flatten`, but with each entry of an open key, such as `vars.width`, on its own."""
    entries: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping) and value and prefix.rstrip(".") not in keys.OPEN_KEYS:
            entries |= _entries(value, f"{prefix}{name}.")
        else:
            entries[f"{prefix}{name}"] = value
    return entries
