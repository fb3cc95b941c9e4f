"""Config keys that are inherited from the checkpoint or pretrained model that a job starts from.

A saved value that names code is never inherited, so loading a stranger's checkpoint imports
nothing; the user has to name that code.
"""

import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runner.checkpoint.finding import Checkpoint
from runner.config import keys
from runner.config.declarations import declarations
from runner.config.exact import kept_exact_keys
from runner.config.references import is_reference, references_in
from runner.config.request import DEFAULT_STEPS, Request
from runner.config.schema import Config
from runner.config.timeline import LENGTHS
from runner.data.tokenizers.repository import open_repository, without_revision
from runner.errors import InputError
from runner.job.conflicts import Values, conflict, differences, is_typed, no_ema, two_sources
from runner.job.foreign_inheritance import from_megatron, from_pretrained
from runner.job.lora_inheritance import inherit_adapters, with_base_of_adapter
from runner.job.sources.megatron import Megatron
from runner.job.sources.saved import Origin, architecture_of, invalid_config
from runner.job.sources.selection import source_of

log = logging.getLogger(__name__)

BRANCH_SECTIONS = ("optim", "schedule", "clip", "ema", "precision", "eval", "train", "model")
NOT_FOR_A_BRANCH = (
    *("train.stop_at", "train.micro_batch", "train.micro_batch_tokens", "train.compile"),
    *("optim.zero", "model.pretrained"),
)


def inherit(request: Request) -> tuple[Request, list[str]]:
    """Returns the request with the inherited keys filled in, and a message for each conflict.

    Hub ids are pinned to their commits here, so that a queued job uses what was submitted.
    """
    inherited, conflicts = _from_source(with_base_of_adapter(request))
    inherited, more = inherit_adapters(request, inherited)
    return inherited, conflicts + more


def _from_source(request: Request) -> tuple[Request, list[str]]:
    source = source_of(request.config)
    if isinstance(source, Origin):
        return _from_checkpoint(request, source)
    if request.task.inspects_runs:
        return request, []
    conflicts: list[str] = []
    if isinstance(source, Megatron):
        request, conflicts = from_megatron(request, source)
    elif source is not None:
        request, conflicts = from_pretrained(request, source)
    return _with_pinned_tokenizer(request), conflicts


def _with_pinned_tokenizer(request: Request) -> Request:
    """Only a job that will wait in a queue needs this before it loads its tokenizer."""
    launcher, name = request.config.launcher, request.config.data.tokenizer
    queued = launcher.name == "slurm" and request.task.submittable and not launcher.dry_run
    if not queued or name in ("byte", "char") or Path(name).expanduser().exists():
        return request
    try:
        return request.replace({"data.tokenizer": open_repository(name).name})
    except InputError as error:
        raise InputError(f"data.tokenizer={name}: {error}") from error


def _from_checkpoint(request: Request, origin: Origin) -> tuple[Request, list[str]]:
    config, checkpoint = request.config, origin.peek()
    saved = checkpoint.manifest.config
    started_elsewhere = (
        config.checkpoint.load
        or config.checkpoint.branch
        or config.model.pretrained
        or config.model.lora.adapter
    )
    # A plain resume repeats its whole command, so there a preset that differs is a mistake too.
    plain_resume = origin.key == "run_dir" and request.task.owns_run_dir and not started_elsewhere

    changes, conflicts = _architecture(request, origin, checkpoint, strict=plain_resume)
    if not plain_resume and not request.was_typed("data.tokenizer"):
        changes["data.tokenizer"] = saved["data.tokenizer"]  # else they are compared by content
    if _was_pinned_as(config.model.pretrained, saved.get("model.pretrained")):
        changes["model.pretrained"] = saved["model.pretrained"]
    if config.data.tokenizer == without_revision(str(saved["data.tokenizer"])):
        changes["data.tokenizer"] = saved["data.tokenizer"]
    changes |= _defaults(request, saved)
    conflicts += _source_problems(request, origin, checkpoint)
    if origin.whole_state and request.task.optimizes:
        kept, differing = kept_exact_keys(request, saved, str(checkpoint.folder))
        changes, conflicts = changes | kept, conflicts + differing
    try:
        request = request.replace(changes)
    except ValidationError as error:
        raise invalid_config(checkpoint, error) from error
    continues = origin.whole_state or not request.task.optimizes  # fine-tuning is a new run
    return _with_legacy_values(request, checkpoint) if continues else request, conflicts


def _was_pinned_as(name: str | None, saved: object) -> bool:
    """Whether `saved` is the ID@COMMIT that the hub id `name`, or a branch of it, resolved to."""
    pinned = re.fullmatch(r"(.+)@([0-9a-f]{40})", str(saved))
    if name is None or pinned is None:
        return False
    names_a_commit = re.search(r"@[0-9a-f]{40}$", name) is not None
    return without_revision(name) == pinned[1] and not names_a_commit


def _with_legacy_values(request: Request, checkpoint: Checkpoint) -> Request:
    """Keep an older run's `Legacy` values, unless the command line sets those keys."""
    saved, now, changes = checkpoint.manifest.config, keys.values(request.config), {}
    for key in declarations(Config):
        if key.legacy is None or request.was_typed(key.name):
            continue
        if key.name not in saved or saved[key.name] == key.legacy.value:
            changes[key.name] = key.legacy.value
            if now[key.name] != key.legacy.value and key.legacy.matters(request.config):
                log.warning(
                    "%s keeps %s, as it was trained; a new run would have %s",
                    checkpoint.folder,
                    keys.spell(key.name, key.legacy.value),
                    keys.spell(key.name, now[key.name]),
                )
    return request.replace(changes)


def _architecture(
    request: Request, origin: Origin, checkpoint: Checkpoint, *, strict: bool
) -> tuple[dict[str, Any], list[str]]:
    """The saved model's keys, and the conflicts. If `strict`, a preset's value conflicts too."""
    now, inherited = keys.values(request.config), architecture_of(checkpoint)
    fix = "use that, or a new run_dir" if origin.key == "run_dir" else "leave the key out"
    changes, conflicts = {}, []
    for key, value in differences(request, inherited).items():
        if not is_reference(value):
            changes[key] = value
            if now[key] is not None and (strict or is_typed(request, key)):
                conflicts.append(conflict(request, key, value, str(checkpoint.folder), fix))
        elif not _same_name(value, now[key]):
            conflicts.append(
                f"{checkpoint.folder} was made with {keys.spell(key, value)}, and code that a "
                "checkpoint names is never run; if you trust it, set that key yourself"
            )
    return changes, conflicts


def _defaults(request: Request, saved: Values) -> dict[str, Any]:
    """The saved values that apply unless the command line sets their keys."""
    config = request.config
    kept = {
        key: saved[key]
        for key in _keys_to_keep(request, saved)
        if key in saved and not is_typed(request, key)
    }
    if request.task.reads_data:
        _warn_of_code_left_out(kept, keys.values(config))
    if (
        config.checkpoint.branch
        and request.task.owns_run_dir
        and not request.was_typed("callbacks")
    ):
        for callback in () if config.callbacks else references_in(saved.get("callbacks")):
            _warn_of_code_left_out({"callbacks": callback}, {"callbacks": None})
    defaults = {key: value for key, value in kept.items() if not is_reference(value)}
    if "train.global_batch" in defaults and not (
        request.task.optimizes or request.task.replays_batches
    ):
        unit = config.parallel.dp * (config.train.micro_batch or 1)
        if not isinstance(batch := defaults["train.global_batch"], int) or batch % unit:
            defaults["train.global_batch"] = -(-config.train.global_batch // unit) * unit
    return defaults


def _warn_of_code_left_out(saved: Values, now: Values) -> None:
    for key, value in saved.items():
        if is_reference(value) and not _same_name(value, now[key]):
            log.warning(
                "the checkpoint was made with %s, which is left out, as code that a checkpoint "
                "names is never run; if you trust it, set that key yourself",
                keys.spell(key, value),
            )


def _keys_to_keep(request: Request, saved: Values) -> list[str]:
    config = request.config
    data = [key for key in keys.values(config) if key.startswith("data.")]
    data = [
        key for key in data if key not in ("data.tokenizer", "data.chat_template", "data.cache_dir")
    ]
    if request.was_typed("data.path"):  # other data, to which the saved blend and split don't apply
        data = ["data.seq_len"]
    if request.task.replays_batches:
        length = () if any(map(request.was_typed, LENGTHS)) else LENGTHS
        return [*data, *length, "seed", "train.global_batch", "train.rampup"]
    if not request.task.optimizes:
        return [*data, "train.global_batch", "model.spans.share", "model.spans.mean_length"]
    if config.checkpoint.branch is not None:
        return _keys_of_the_same_run(request, data)
    limit = config.model.max_positions if request.was_typed("model.max_positions") else None
    too_long = config.data.seq_len > (limit or saved.get("model.max_positions") or math.inf)
    return ["data.seq_len"] if too_long else []


def _keys_of_the_same_run(request: Request, data: list[str]) -> list[str]:
    """A branch inherits each key of the saved run that neither the command nor a preset sets."""
    config = request.config
    now, default = keys.values(config), keys.values(Config())
    run = [*data, "seed", *(key for key in now if key.partition(".")[0] in BRANCH_SECTIONS)]
    excluded = {*NOT_FOR_A_BRANCH, *LENGTHS, *config.model.architecture()}
    untouched = [key for key in run if key not in excluded and now[key] == default[key]]
    has_length = config.train.steps != DEFAULT_STEPS or any(map(request.was_typed, LENGTHS))
    return untouched if has_length else [*untouched, *LENGTHS]


def _source_problems(request: Request, origin: Origin, checkpoint: Checkpoint) -> Iterator[str]:
    config, manifest = request.config, checkpoint.manifest
    if origin.whole_state and request.task.optimizes:
        if manifest.release:
            yield (
                f"{checkpoint.folder} holds weights alone; "
                "start from it with checkpoint.load and a new run_dir"
            )
    elif config.checkpoint.weights == "ema":
        yield from (
            no_ema(found.folder)
            for found in origin.checkpoints()
            if not any(key.startswith("ema/") for key in found.manifest.tensors)
        )
    names_one = request.was_typed("model.pretrained")  # beside adapters, it names their base
    has_two = origin.key != "run_dir" and names_one and manifest.base is None
    name, saved = config.model.pretrained, manifest.config.get("model.pretrained")
    if has_two and name not in (None, saved) and not _was_pinned_as(name, saved):
        yield two_sources(origin.key)


def _same_name(saved: str, now: object) -> bool:
    """Compare two file.py:name by name alone, as a job's code snapshot moves the file."""
    return isinstance(now, str) and saved.rpartition(":")[2] == now.rpartition(":")[2]
