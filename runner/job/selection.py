"""Choosing where a task's weights come from."""

from collections.abc import Sequence

from runner.checkpoint.finding import has_checkpoints
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.weights.megatron.formats import find_megatron_checkpoint
from runner.weights.source import WeightSource
from runner.weights.sources.exported import Export, is_export
from runner.weights.sources.lockstep import Average, LockstepCheckpoint
from runner.weights.sources.megatron import Megatron
from runner.weights.sources.pretrained import Pretrained


def source_of(config: Config) -> WeightSource | None:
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


def origin_of(config: Config) -> LockstepCheckpoint | None:
    """The source, if it is a checkpoint of Lockstep's own."""
    source = source_of(config)
    return source if isinstance(source, LockstepCheckpoint) else None


def source_at(paths: Sequence[str], which: str) -> WeightSource:
    """What `checkpoint.load=PATHS checkpoint.weights=WHICH` names."""
    if len(paths) > 1:
        return Average("checkpoint.load", paths[-1], tuple(paths), which=which)
    if is_export(paths[0]):
        return Export("checkpoint.load", paths[0])
    if folder := find_megatron_checkpoint(paths[0]):
        return Megatron("checkpoint.load", paths[0], folder)
    return LockstepCheckpoint("checkpoint.load", paths[0], which=which)
