"""Reading what a job starts from: a checkpoint, a published model, an adapter, or nothing."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from runner.checkpoint.finding import Checkpoint, has_checkpoints
from runner.config import keys
from runner.config.data import matches
from runner.config.declarations import declarations
from runner.config.inheritance import Use
from runner.config.lora import ADAPTER_KEYS
from runner.config.migrations import upgraded
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE, CODE, FRAMING
from runner.config.task import Purpose
from runner.errors import InputError
from runner.job.selection import origin_of, source_of
from runner.launch.rank_info import rank_info_from_environment
from runner.lora.peft_folder import PeftFolder, is_peft_folder, is_peft_repository
from runner.lora.sources import adapter_settings
from runner.resolve.layering import StoredSettings, resolve
from runner.tokenizers.repository import open_repository, without_revision
from runner.tracking.run_folder import CONFIG, HEADER
from runner.tracking.runs.records import JobRecords, JobSpec
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import LockstepCheckpoint
from runner.weights.sources.megatron import Megatron

PATH_KEYS = {
    *("data.path", "data.valid", "data.cache_dir", "eval.choices"),
    *("model.pretrained", "model.lora.adapter", "checkpoint.load", "checkpoint.branch"),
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
    request = _with_base_of_adapter(request)
    if _takes_the_runs_weights(request):
        request = request.without("model.pretrained")
    source = source_of(request.config)
    if isinstance(source, LockstepCheckpoint):
        checkpoint = source.peek()
        request = _with_moved_base(request, checkpoint)
        layers = [_of_checkpoint(request, source, checkpoint)]
        request = _with_preset_for_its_code(request, layers[0])
        problems += _checkpoint_problems(request, source, layers[0])
    elif source is not None:
        layers = [_imported(request, source.key, source.path, source.settings(request.config))]
        problems += _import_problems(request, source, layers[0])
        request = request.replace({"model.pretrained": layers[0].values.get("model.pretrained")})
    else:
        layers = []
    request, conflicts = resolve(request, [*_of_adapter(request, layers), *layers])
    return _with_pinned_tokenizer(request), problems + conflicts


def _takes_the_runs_weights(request: Request) -> bool:
    """Whether a typed `run_dir` names the weights, and so beats a preset's `model.pretrained`.

    In training the preset's is the run's start, which must match, unless an adapter named that.
    """
    origin = origin_of(request.config)
    if origin is None or origin.key != "run_dir" or request.was_typed("model.pretrained"):
        return False
    return request.config.purpose is not Purpose.TRAIN or request.was_typed("model.lora.adapter")


def _use_of(request: Request, origin: LockstepCheckpoint) -> Use:
    purpose = request.config.purpose
    if purpose is Purpose.TRAIN and origin.key == "run_dir":
        return Use.RESUME
    if purpose is Purpose.REPLAY or (purpose.optimizes and origin.whole_state):
        return Use.BRANCH
    return Use.FINE_TUNE if purpose.optimizes else Use.EVALUATE


def _of_checkpoint(
    request: Request, origin: LockstepCheckpoint, checkpoint: Checkpoint
) -> StoredSettings:
    manifest = checkpoint.manifest
    folder = str(manifest.state.get("working_folder", "."))
    values = _for_this_machine(_seen_from_here(upgraded(manifest.config), folder, request), request)
    return StoredSettings(str(checkpoint.folder), _use_of(request, origin), values)


def _with_preset_for_its_code(request: Request, stored: StoredSettings) -> Request:
    """Using a model of one's own takes a preset to name the code, whose sizes don't count."""
    described = [key for key in declarations(Config) if key.scope in (ARCHITECTURE, FRAMING)]
    code = {key.name for key in described if CODE in key.traits}
    if stored.use is not Use.EVALUATE or not any(map(stored.values.get, code & request.in_presets)):
        return request
    sizes = {key.name for key in described} - code
    kept = {name for name in request.in_presets if keys.declared_name(name) not in sizes}
    return replace(request, in_presets=frozenset(kept))


def _imported(request: Request, key: str, path: str, settings: dict[str, Any]) -> StoredSettings:
    """Its tokenizer is named by its own path, and so is from the environment if that is."""
    if expression := request.config.from_environment.get(key):
        settings = settings | {"from_environment": {"data.tokenizer": expression}}
    return StoredSettings(f"{key}={path}", Use.IMPORT, settings)


def _unsaved_run(request: Request) -> StoredSettings | None:
    """A run that ended before its first save starts again, unless the command describes another."""
    folder, task = Path(request.config.run_dir), request.config.task
    if (
        request.config.purpose is not Purpose.TRAIN
        or not folder.is_dir()
        or has_checkpoints(str(folder))
    ):
        return None
    if request.describes_a_run:
        return None
    file = folder / CONFIG
    if file.is_file() and (text := file.read_bytes()).startswith(HEADER.encode()):
        try:
            values = keys.flatten(yaml.safe_load(text) or {})
        except yaml.YAMLError as error:
            raise InputError(f"{file} can't be read: {error}") from error
    elif spec := JobRecords(folder, task).read(JobSpec):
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
            rebased = _rebased(saved[key], folder)
            values[key] = asked[key] if _same_files(asked[key], rebased) else rebased
    return values


def _rebased(value: Any, folder: str) -> Any:
    """A path stays as it is if `folder` no longer has it, as after moving a whole project."""
    if isinstance(value, dict):
        return {name: _rebased(path, folder) for name, path in value.items()}
    if isinstance(value, list):
        return [_rebased(path, folder) for path in value]
    if not isinstance(value, str) or _same_files(folder, "."):
        return value
    path = os.path.join(folder, value)  # noqa: PTH118
    return path if any(matches(path)) else value


def _for_this_machine(saved: dict[str, Any], request: Request) -> dict[str, Any]:
    """The saved values, but for those that belong to the place where they were saved."""
    values = dict(saved)
    can_submit = shutil.which("sbatch") and rank_info_from_environment() is None
    if saved.get("launcher.name") == "slurm" and not (can_submit or request.is_given("launcher")):
        return {key: value for key, value in values.items() if not key.startswith("launcher.")}
    return values


def _same_files(one: Any, other: Any) -> bool:
    def real(paths: Any) -> list[str]:
        listed = paths if isinstance(paths, list) else [paths]
        return [os.path.realpath(os.path.expanduser(str(path))) for path in listed]  # noqa: PTH111

    return bool(one and other) and real(one) == real(other)


def _checkpoint_problems(
    request: Request, origin: LockstepCheckpoint, stored: StoredSettings
) -> Iterator[str]:
    config, checkpoint, model = request.config, origin.peek(), request.config.model
    if origin.whole_state and request.config.purpose.optimizes:
        if checkpoint.manifest.release:
            yield (
                f"{checkpoint.folder} holds weights alone; "
                "start from it with checkpoint.load and a new run_dir"
            )
    elif config.checkpoint.weights == "ema":
        for found in origin.checkpoints():
            if not any(key.startswith("ema/") for key in found.manifest.tensors):
                yield _no_ema(found.folder)
    if stored.use is Use.RESUME:  # whose sources must match
        return
    saved = str(stored.values.get("model.pretrained"))
    if model.pretrained not in (None, saved, without_revision(saved)) and not stored.values.get(
        "model.lora.rank"
    ):
        yield _two_sources(origin.key)
    if model.lora.adapter not in (None, stored.values.get("model.lora.adapter")):
        if stored.values.get("model.lora.rank"):
            yield f"model.lora.adapter and {origin.key} both have adapters; set only one"
        elif stored.use is Use.BRANCH:
            yield (
                f"{origin.key}={origin.path} was trained without adapters; to add some, start a "
                "new run_dir with checkpoint.load"
            )
    if model.lora.base and not (stored.values.get("model.lora.rank") or model.lora.adapter):
        yield NEEDS_ADAPTERS


def _import_problems(
    request: Request, source: WeightSource, stored: StoredSettings
) -> Iterator[str]:
    config = request.config
    if config.checkpoint.weights == "ema":
        yield _no_ema(Path(source.path))
    if config.model.pretrained is not None and source.key != "model.pretrained":
        yield _two_sources(source.key)
    if config.model.lora.base and not config.model.lora.adapter:
        yield NEEDS_ADAPTERS
    if "data.tokenizer" in stored.values or config.model.lora.adapter:
        return
    if isinstance(source, Megatron) and not request.is_set("data.tokenizer"):
        yield source.missing_tokenizer()
    elif not request.is_set("data.tokenizer"):
        yield (
            f"{stored.name} has no tokenizer; set data.tokenizer to the Hugging Face id or folder "
            "of the one that it was trained with"
        )


NEEDS_ADAPTERS = (
    "model.lora.base is for adapters whose base has moved; name the base of new adapters with "
    "model.pretrained or checkpoint.load"
)


def _no_ema(folder: Path) -> str:
    return f"checkpoint.weights=ema, but {folder} has no EMA; use checkpoint.weights=model"


def _two_sources(key: str) -> str:
    return f"model.pretrained and {key} both say where to start; set only one"


def _with_base_of_adapter(request: Request) -> Request:
    """A PEFT folder, under whichever key, is `model.lora.adapter`, and names a default base."""
    values = keys.values(request.config)
    for key, is_adapter in (
        ("checkpoint.load", is_peft_folder),
        ("model.pretrained", is_peft_repository),
    ):
        path = values[key]
        if not request.config.model.lora.adapter and isinstance(path, str) and is_adapter(path):
            request = request.moved(key, "model.lora.adapter")
    if request.was_typed("model.lora.adapter"):  # it stands for these keys, and so beats a preset's
        request = replace(request, in_presets=request.in_presets - set(ADAPTER_KEYS))
    config, lora = request.config, request.config.model.lora
    if lora.adapter is None or origin_of(config):
        return request
    folder = PeftFolder(lora.adapter)
    named = lora.base or folder.config().base
    if source_of(config) is None and named is None:
        raise folder.error("it names no base; set model.pretrained or checkpoint.load to that")
    names_base = request.was_typed("model.pretrained") or config.checkpoint.load
    beats_preset = named and request.was_typed("model.lora.adapter") and not names_base
    if source_of(config) is None or beats_preset:
        return request.replace({"model.pretrained": named})
    return request


def _with_moved_base(request: Request, checkpoint: Checkpoint) -> Request:
    """Beside a checkpoint of adapters, `model.pretrained` says where their base is now."""
    model, base = request.config.model, checkpoint.manifest.base
    if base is None or model.lora.base or model.pretrained is None:
        return request
    is_same = _same_files(model.pretrained, base.pretrained) or (
        model.pretrained == without_revision(base.pretrained or "")
    )
    return request if is_same else request.replace({"model.lora.base": model.pretrained})


def _of_adapter(request: Request, bases: list[StoredSettings]) -> list[StoredSettings]:
    """A PEFT adapter, unless a checkpoint has taken its place. It may change its base's keys."""
    path = request.config.model.lora.adapter
    if path is None or any(
        base.values.get("model.lora.rank") or base.use is Use.RESUME for base in bases
    ):
        return []
    model = resolve(request, bases)[0].config.model
    return [_imported(request, "model.lora.adapter", path, adapter_settings(path, model))]


def _with_pinned_tokenizer(request: Request) -> Request:
    """Only a job that will wait in a queue needs this before it loads its tokenizer."""
    launcher, name = request.config.launcher, request.config.data.tokenizer
    if not request.config.is_submitted or launcher.dry_run or origin_of(request.config):
        return request
    if name in ("byte", "char") or Path(name).expanduser().exists():
        return request
    try:
        return request.replace({"data.tokenizer": open_repository(name).name})
    except InputError as error:
        raise InputError(f"data.tokenizer={name}: {error}") from error
