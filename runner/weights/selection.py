"""Which source `run_dir`, `checkpoint.load`, `checkpoint.branch` and `model.pretrained` name."""

import importlib
import os
import pkgutil
import re
from collections.abc import Sequence
from pathlib import Path

from runner.checkpoint.finding import has_checkpoints
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import InputError
from runner.tokenizers.repository import MODEL_CONFIG, open_repository
from runner.weights import sources
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import Average, LockstepCheckpoint
from runner.weights.sources.pretrained import Pretrained


def named_source(config: Config) -> WeightSource | None:
    """In training, a checkpoint in `run_dir` wins. Other tasks fall back on `run_dir`."""
    purpose, which = config.purpose, config.checkpoint.weights
    own = (
        LockstepCheckpoint("run_dir", config.run_dir, which=which)
        if has_checkpoints(config.run_dir)
        else None
    )
    if own and purpose is Purpose.TRAIN:
        return own
    if paths := config.checkpoint.load_paths:
        return source_at(paths, which)
    if config.checkpoint.branch is not None:
        return LockstepCheckpoint("checkpoint.branch", config.checkpoint.branch, which=which)
    if own and (purpose.needs_weights or purpose is Purpose.REPLAY):
        return own
    if config.model.pretrained is not None:
        return Pretrained("model.pretrained", config.model.pretrained)
    return None


def key_that_takes(path: str) -> str:
    """`model.pretrained` for a Hugging Face folder or id, and otherwise `checkpoint.load`."""
    folder = Path(path).expanduser()
    is_hub_id = re.fullmatch(r"[\w.-]+(/[\w.-]+)?(@.+)?", path) is not None
    is_local = (
        folder.exists() or not is_hub_id or (len(folder.parts) > 1 and folder.parent.is_dir())
    )
    if is_local and not folder.is_dir():
        raise InputError("there is no such folder")
    is_checkpoint = is_local and not (folder / MODEL_CONFIG).exists()
    return "checkpoint.load" if is_checkpoint else "model.pretrained"


def pinned(path: str) -> str:
    """A name for the weights now at `path` that stays theirs: a commit, or a run's checkpoint."""
    if key_that_takes(path) == "model.pretrained":
        return open_repository(path, "adapter_config.json").name  # it may be PEFT's
    (place,) = source_at([path], "model").locations()
    inside = os.path.relpath(place, Path(path).expanduser().resolve())
    if inside == ".":
        return path
    return place if inside.startswith("..") else str(Path(path, inside))


def source_at(paths: Sequence[str], which: str) -> WeightSource:
    """What `checkpoint.load=PATHS checkpoint.weights=WHICH` names."""
    key = "checkpoint.load"
    if len(paths) > 1:
        return Average(key, paths[-1], tuple(paths), which=which)
    for module in pkgutil.iter_modules(sources.__path__, f"{sources.__name__}."):
        kind: type[WeightSource] | None = vars(importlib.import_module(module.name)).get("SOURCE")
        if kind and (source := kind.found_at(key, paths[0])):
            return source
    return LockstepCheckpoint(key, paths[0], which=which)
