"""What a model is trained or scored on. `base.py` has the interface, and each other file one."""

from runner.config.schema import Config
from runner.data.sample_format import SampleFormat
from runner.distributed.mesh import Mesh
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.objectives.base import TrainingObjective
from runner.train.objectives.language_modeling import LanguageModeling
from runner.train.objectives.sample_loss import SampleLoss


def objective_of(
    config: Config, mesh: Mesh, tokenizer: Tokenizer | None = None
) -> TrainingObjective:
    return _objective_class(config)(config, mesh, tokenizer)


def sample_format_of(config: Config) -> SampleFormat:
    return _objective_class(config).sample_format(config)


def _objective_class(config: Config) -> type[TrainingObjective]:
    """The one place that chooses a run's objective, and with it the format of its samples."""
    return LanguageModeling if config.model.objective is None else SampleLoss
