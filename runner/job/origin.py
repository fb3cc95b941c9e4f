"""Which checkpoint a task starts from."""

from dataclasses import dataclass

from runner.checkpoint.finding import Checkpoint, has_checkpoints, peek
from runner.config.schema import Config
from runner.config.task import task_named


@dataclass(frozen=True)
class Origin:
    """A checkpoint to start from, and the key that named it."""

    key: str
    path: str

    @property
    def whole_state(self) -> bool:
        """Whether training resumes with the optimizer state and data position, not just weights."""
        return self.key != "checkpoint.load"

    def peek(self) -> Checkpoint:
        return peek(self.key, self.path)


def origin_of(config: Config) -> Origin | None:
    """In training, a checkpoint in `run_dir` wins. Other tasks fall back on `run_dir`."""
    task = task_named(config.task)
    own = Origin("run_dir", config.run_dir) if has_checkpoints(config.run_dir) else None
    if own and task.owns_run_dir:
        return own
    if config.checkpoint.load is not None:
        return Origin("checkpoint.load", config.checkpoint.load)
    if config.checkpoint.branch is not None:
        return Origin("checkpoint.branch", config.checkpoint.branch)
    return own if task.needs_weights or task.replays_batches else None
