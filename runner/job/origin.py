"""Choosing where a task's weights come from."""

from runner.checkpoint.finding import has_checkpoints
from runner.config.schema import Config
from runner.config.task import task_named
from runner.job.sources.pretrained import Pretrained
from runner.job.sources.saved import Origin
from runner.job.sources.source import WeightSource


def source_of(config: Config) -> WeightSource | None:
    """In training, a checkpoint in `run_dir` wins. Other tasks fall back on `run_dir`."""
    task = task_named(config.task)
    own = Origin("run_dir", config.run_dir) if has_checkpoints(config.run_dir) else None
    if own and task.owns_run_dir:
        return own
    if config.checkpoint.load is not None:
        return Origin("checkpoint.load", config.checkpoint.load)
    if config.checkpoint.branch is not None:
        return Origin("checkpoint.branch", config.checkpoint.branch)
    if own and (task.needs_weights or task.replays_batches):
        return own
    if config.model.pretrained is not None:
        return Pretrained("model.pretrained", config.model.pretrained)
    return None


def origin_of(config: Config) -> Origin | None:
    """The source, if it is a checkpoint of Lockstep's own."""
    source = source_of(config)
    return source if isinstance(source, Origin) else None
