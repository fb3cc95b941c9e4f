"""What a command is for. Code below `tasks/` acts on `config.purpose`, not on the task's name."""

from enum import StrEnum, auto

from runner.config.section import Needs


class Purpose(StrEnum):
    """Each task declares one. It decides which weights and data are loaded, and what is saved."""

    TRAIN = auto()  # takes optimizer steps, saves them in run_dir, and resumes from there
    REHEARSE = auto()  # takes optimizer steps, and saves nothing
    EVALUATE = auto()  # runs stored weights on data
    GENERATE = auto()  # runs stored weights on prompts
    CONVERT = auto()  # reads stored weights, and doesn't run them
    REPLAY = auto()  # reads the batches that a run trains on, without its weights
    ESTIMATE = auto()  # reads the keys of training, but neither weights nor data
    TOKENIZE = auto()  # fills the token cache. On Slurm it is one process without GPUs
    INSPECT = auto()  # reads the folder of a run or a sweep, and inherits no key from it
    OTHER = auto()  # needs only the config

    @property
    def optimizes(self) -> bool:
        return self in (Purpose.TRAIN, Purpose.REHEARSE)

    @property
    def needs_weights(self) -> bool:
        """Whether it can't start from initial weights."""
        return self in (Purpose.EVALUATE, Purpose.GENERATE, Purpose.CONVERT)

    @property
    def loads_weights(self) -> bool:
        return self.optimizes or self.needs_weights

    @property
    def runs_model(self) -> bool:
        return self.loads_weights and self is not Purpose.CONVERT

    @property
    def reads_training_batches(self) -> bool:
        return self.optimizes or self is Purpose.REPLAY

    @property
    def reads_data(self) -> bool:
        return self.reads_training_batches or self is Purpose.EVALUATE


def needs_task(*names: str) -> Needs:
    """For the keys that belong to particular tasks."""
    return Needs(f"task={' or '.join(names)}", lambda config: config.task in names)
