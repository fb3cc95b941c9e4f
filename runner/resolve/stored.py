"""Reading the settings that a job inherits from its source of weights, or from an unsaved run.

`inherit` turns each into a `StoredSettings`, and `layering.resolve` puts those under the request.
"""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from runner.checkpoint.finding import has_checkpoints
from runner.config import keys
from runner.config.data import matches
from runner.config.migrations import upgraded
from runner.config.objective import COMPUTES_LOSS
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE, CODE, FRAMING, LITERAL, SOURCE, Use
from runner.config.task import Purpose
from runner.errors import InputError, amended
from runner.launch.rank_info import rank_info_from_environment
from runner.resolve.layering import StoredSettings, resolve
from runner.resolve.sources import source_of, with_one_start
from runner.tokenizers.repository import open_repository
from runner.tracking.run_folder import CONFIG, HEADER
from runner.tracking.runs.records import JobRecords, JobSpec
from runner.weights.selection import named_source, pinned
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import LockstepCheckpoint, origin_of

TEACHER = "objective.teacher"
PATH_KEYS = {
    *("data.path", "data.valid", "data.cache_dir", "eval.choices", "eval.generate", TEACHER),
    *(name for name in keys.in_scope(SOURCE) if LITERAL in keys.DECLARED[name].traits),
}


def inherit(request: Request) -> tuple[Request, list[str]]:
    """The request with all that it inherits, and a message for each conflict.

    Hub ids are pinned to their commits here, so that a queued job uses what was submitted.
    """
    if request.config.purpose is Purpose.INSPECT:
        return request, []
    problems: list[str] = []
    if unsaved := _unsaved_run(request):
        request, problems = resolve(request, [unsaved])
    request = with_one_start(request)
    layers: list[StoredSettings] = []
    if source := source_of(request.config):
        request, layers, found = _of_source(request, source)
        problems += found
    request, conflicts = resolve(request, layers)
    return _with_pinned_teacher(_with_pinned_tokenizer(request), layers), problems + conflicts


def has_teacher(config: Config) -> bool:
    return config.objective.name == "distill" and bool(COMPUTES_LOSS.is_met(config))


def _of_source(
    request: Request, source: WeightSource
) -> tuple[Request, list[StoredSettings], list[str]]:
    """The settings of each source in its stack, strongest first, and what it can't give."""
    if not (stack := source.stack()):
        return request, [], [*source.problems(request, {})]
    named, *above = stack
    if origin := origin_of(named):
        stored = _of_checkpoint(request, origin)
        request = _with_preset_for_its_code(request, stored)
    else:
        stored = _imported(request.config, named)
    layers, problems = [stored], [*source.problems(request, stored.values)]
    if origin is None:
        if not (above or "data.tokenizer" in stored.values or request.is_set("data.tokenizer")):
            problems.append(named.missing_tokenizer())
        request = request.replace({"model.pretrained": stored.values.get("model.pretrained")})
    for each in above:  # which may change the keys of those below it
        layers.insert(0, _imported(resolve(request, layers)[0].config, each))
    return request, layers, problems


def _use_of(config: Config, origin: LockstepCheckpoint) -> Use:
    if origin.is_resumed(config):
        return Use.RESUME
    if config.purpose is Purpose.REPLAY or origin.is_continued(config):
        return Use.BRANCH
    return Use.FINE_TUNE if config.purpose.optimizes else Use.EVALUATE


def _of_checkpoint(request: Request, origin: LockstepCheckpoint) -> StoredSettings:
    checkpoint = origin.peek()
    manifest = checkpoint.manifest
    folder = str(manifest.state.get("working_folder", "."))
    values = _for_this_machine(_seen_from_here(upgraded(manifest.config), folder, request), request)
    return StoredSettings(str(checkpoint.folder), _use_of(request.config, origin), values)


def _with_preset_for_its_code(request: Request, stored: StoredSettings) -> Request:
    """Using a model of one's own takes a preset to name the code, whose sizes don't count."""
    described = set(keys.in_scope(ARCHITECTURE, FRAMING))
    code = {name for name in described if CODE in keys.DECLARED[name].traits}
    if stored.use is not Use.EVALUATE or not any(map(stored.values.get, code & request.in_presets)):
        return request
    sizes = described - code
    kept = {name for name in request.in_presets if keys.key_and_entry(name)[0] not in sizes}
    return replace(request, in_presets=frozenset(kept))


def _imported(config: Config, source: WeightSource) -> StoredSettings:
    """Its tokenizer is named by its own path, and so is from the environment if that is."""
    settings = source.settings(config)
    if expression := config.from_environment.get(source.key):
        settings = settings | {"from_environment": {"data.tokenizer": expression}}
    return StoredSettings(f"{source.key}={source.path}", Use.IMPORT, settings)


def _unsaved_run(request: Request) -> StoredSettings | None:
    """A run that ended before its first save starts again, unless the command describes another."""
    config, folder = request.config, Path(request.config.run_dir)
    if config.purpose is not Purpose.TRAIN or not folder.is_dir():
        return None
    if has_checkpoints(str(folder)) or request.describes_a_run:
        return None
    file = folder / CONFIG
    if file.is_file() and (text := file.read_bytes()).startswith(HEADER.encode()):
        try:
            values = keys.flatten(yaml.safe_load(text) or {})
        except yaml.YAMLError as error:
            raise InputError(f"{file} can't be read: {error}") from error
    elif spec := JobRecords(folder, config.task).read(JobSpec):
        values = spec.config
    else:
        return None
    return StoredSettings(str(folder), Use.RESUME, _for_this_machine(upgraded(values), request))


def _seen_from_here(saved: dict[str, Any], folder: str, request: Request) -> dict[str, Any]:
    """The saved values, with paths that lead to the same files from the current folder.

    They were written in `folder`. One that the command names in any spelling takes that spelling.
    """
    asked, values = keys.values(request.config), dict(saved)
    for key in PATH_KEYS & saved.keys():
        if saved[key] != asked[key]:
            rebased = keys.map_texts(saved[key], lambda path: _rebased(path, folder))
            values[key] = asked[key] if _same_files(asked[key], rebased) else rebased
    return values


def _rebased(path: str, folder: str) -> str:
    """A path stays as it is if `folder` no longer has it, as after moving a whole project."""
    there = os.path.join(folder, path)  # noqa: PTH118
    return there if not _same_files(folder, ".") and any(matches(there)) else path


def _for_this_machine(saved: dict[str, Any], request: Request) -> dict[str, Any]:
    """The saved values, but for those that belong to the place where they were saved."""
    can_submit = shutil.which("sbatch") and rank_info_from_environment() is None
    if saved.get("launcher.name") == "slurm" and not (can_submit or request.is_given("launcher")):
        return {key: value for key, value in saved.items() if not key.startswith("launcher.")}
    return saved


def _same_files(one: Any, other: Any) -> bool:
    def real(paths: Any) -> list[str]:
        listed = paths if isinstance(paths, list) else [paths]
        return [os.path.realpath(os.path.expanduser(str(path))) for path in listed]  # noqa: PTH111

    return bool(one and other) and real(one) == real(other)


def _with_pinned_tokenizer(request: Request) -> Request:
    """Only a job that will wait in a queue needs this before it loads its tokenizer."""
    launcher, name = request.config.launcher, request.config.data.tokenizer
    is_queued = request.config.is_submitted and not launcher.dry_run
    if not is_queued or origin_of(named_source(request.config)):
        return request
    if name in ("byte", "char") or Path(name).expanduser().exists():
        return request
    with amended(subject=f"data.tokenizer={name}"):
        return request.replace({"data.tokenizer": open_repository(name).name})


def _with_pinned_teacher(request: Request, layers: list[StoredSettings]) -> Request:
    """A run keeps the checkpoints that it started with, even if the teacher has trained on."""
    if not has_teacher(request.config) or (given := request.config.objective.teacher) is None:
        return request
    resumed = (stored.values.get(TEACHER) or [] for stored in layers if stored.use is Use.RESUME)
    saved = [path for each in resumed for path in ([each] if isinstance(each, str) else each)]

    def kept(path: str) -> str:
        for folder in (Path(each) for each in saved if Path(each).name.startswith("iter_")):
            if any(_same_files(path, str(each)) for each in (folder, *folder.parents[:2])):
                if not folder.is_dir():
                    raise InputError(
                        f"{TEACHER}: this run learns from {folder}, which has been moved or "
                        "pruned. Give its new place, or go on with another by checkpoint.branch"
                    )
                return str(folder)
        with contextlib.suppress(InputError):  # which is reported with the teacher's other problems
            return pinned(path)
        return path

    return request.replace({TEACHER: keys.map_texts(given, kept)})
