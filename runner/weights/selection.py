"""Which source `run_dir`, `checkpoint.load`, `checkpoint.branch` and `model.pretrained` name."""

import importlib
import pkgutil
from collections.abc import Sequence

from runner.checkpoint.finding import has_checkpoints
from runner.config.schema import Config
from runner.config.task import Purpose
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
