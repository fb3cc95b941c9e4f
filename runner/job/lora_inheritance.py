"""The `model.lora.*` keys that come with a checkpoint of adapters, or with a PEFT adapter."""

import logging
from typing import Any

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.peft_folder import PeftFolder, is_peft_folder
from runner.config import keys
from runner.config.lora import ADAPTER_KEYS
from runner.config.request import Request
from runner.data.tokenizers.repository import without_revision
from runner.job.sources.adapters import adapter_settings
from runner.job.sources.base import absolute
from runner.job.sources.saved import Origin
from runner.job.sources.selection import origin_of, source_of

log = logging.getLogger(__name__)


def with_base_of_adapter(request: Request) -> Request:
    """Set `model.pretrained` to the base that `model.lora.adapter` names, if there is no other."""
    request = _with_adapter_key(request)
    config = request.config
    if config.model.lora.adapter is None or origin_of(config) or request.task.inspects_runs:
        return request
    folder = PeftFolder(config.model.lora.adapter)
    named, given = folder.config().base, config.model.pretrained
    if source_of(config) is None and named is None:
        raise folder.error("it names no base; set model.pretrained or checkpoint.load to that")
    if source_of(config) is None or (named and _overrides_presets_base(request)):
        return request.replace({"model.pretrained": named})
    if named and given and len({without_revision(absolute(name)) for name in (named, given)}) > 1:
        log.warning("%s was made for %s, and is applied to %s", folder.path, named, given)
    return request


def inherit_adapters(asked: Request, request: Request) -> tuple[Request, list[str]]:
    """Fill in LoRA's keys, and list the conflicts. `request` is `asked` with all else inherited."""
    lora, origin = _with_adapter_key(asked).config.model.lora, origin_of(request.config)
    request = request.replace({"model.lora": lora.model_dump()})  # a branch has copied them
    if origin and (checkpoint := origin.peek()).manifest.base:
        return _from_checkpoint(request, origin, checkpoint)
    conflicts = []
    if origin and origin.whole_state and request.task.optimizes and (lora.rank or lora.adapter):
        conflicts.append(
            f"{origin.key}={origin.path} was trained without adapters; to add some, start a new "
            "run_dir with checkpoint.load"
        )
    elif lora.base is not None:
        conflicts.append(
            "model.lora.base is for a checkpoint of adapters whose base has moved; name the base "
            "of other adapters with model.pretrained or checkpoint.load"
        )
    elif lora.adapter is not None and not request.task.inspects_runs:
        return _from_peft(request, PeftFolder(lora.adapter))
    return request, conflicts


def _with_adapter_key(request: Request) -> Request:
    """An adapter's folder in `checkpoint.load` or `model.pretrained` means `model.lora.adapter`."""
    config = request.config
    paths = {"checkpoint.load": config.checkpoint.load, "model.pretrained": config.model.pretrained}
    for key, path in paths.items():
        if config.model.lora.adapter is None and isinstance(path, str) and is_peft_folder(path):
            return request.replace({key: None, "model.lora.adapter": path})
    return request


def _overrides_presets_base(request: Request) -> bool:
    """Whether the command names an adapter, and leaves its base to a preset at most."""
    config, typed = request.config, request.was_typed
    names_adapter = config.model.lora.adapter and (
        typed("model.lora.adapter") or typed("checkpoint.load")
    )
    return bool(names_adapter) and not (typed("model.pretrained") or config.checkpoint.load)


def _from_checkpoint(
    request: Request, origin: Origin, checkpoint: Checkpoint
) -> tuple[Request, list[str]]:
    config, saved, base = request.config, checkpoint.manifest.config, checkpoint.manifest.base
    assert base is not None
    model, inherited = config.model, {key: saved[key] for key in ADAPTER_KEYS}
    resumes = origin.key == "run_dir" and request.task.owns_run_dir
    # Such a resume repeats its whole command, so there a preset's values count as typed.
    repeats = resumes and not (config.checkpoint.load or config.checkpoint.branch)
    strict = repeats and model.lora.rank > 0 and model.lora.adapter is None
    conflicts = _conflicts(request, inherited, str(checkpoint.folder), strict=strict)
    if model.lora.adapter is not None and not resumes:
        conflicts.append(f"model.lora.adapter and {origin.key} both have adapters; set only one")
    presets_base = repeats and not _overrides_presets_base(request)
    named = model.pretrained if presets_base or request.was_typed("model.pretrained") else None
    if model.lora.base is None and named and absolute(named) != base.pretrained:
        inherited["model.lora.base"] = named
    return request.replace(inherited), conflicts


def _from_peft(request: Request, folder: PeftFolder) -> tuple[Request, list[str]]:
    config, model = folder.config(), request.config.model
    inherited = adapter_settings(folder.path, model)
    if config.lora_dropout and request.task.optimizes:
        log.warning(
            "%s has lora_dropout=%g; Lockstep trains adapters without dropout",
            folder.path,
            config.lora_dropout,
        )
    fixed = {key: inherited[key] for key in ADAPTER_KEYS}
    free = {key: value for key, value in inherited.items() if not request.is_given(key)}
    return request.replace(free | fixed), _conflicts(request, fixed, folder.path, strict=False)


def _conflicts(request: Request, inherited: dict[str, Any], source: str, strict: bool) -> list[str]:
    now = keys.values(request.config)
    return [
        f"{keys.spell(key, now[key])}, but the adapters in {source} have "
        f"{keys.spell(key, value)}; use that or, to start from them with others or none, merge "
        "them with task=export"
        for key, value in inherited.items()
        if now[key] != value and (strict or request.was_typed(key))
    ]
