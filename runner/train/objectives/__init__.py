"""What a model is trained or scored on. `base.py` has the interface, and most other files one."""

from typing import cast

from runner.config.objective import COMPUTES_LOSS
from runner.config.references import load_reference
from runner.config.schema import Config
from runner.data.sample_format import SampleFormat
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.objectives.base import TrainingObjective
from runner.train.objectives.distill import Distillation
from runner.train.objectives.dpo import DPO
from runner.train.objectives.grpo import GRPO
from runner.train.objectives.language_modeling import LanguageModeling
from runner.train.objectives.log_probs import LogProbObjective
from runner.train.objectives.sample_loss import SampleLoss

BUILT_IN: dict[str, type[TrainingObjective]] = {
    "lm": LanguageModeling,
    "dpo": DPO,
    "distill": Distillation,
    "grpo": GRPO,
}
# What `objective.provider` may extend, by the `objective.name` whose data it reads.
EXTENSIBLE = {"grpo": GRPO, "dpo": DPO, "lm": LogProbObjective}


def objective_of(
    config: Config, mesh: Mesh, tokenizer: Tokenizer | None = None
) -> TrainingObjective:
    is_users = config.objective.provider and COMPUTES_LOSS.is_met(config)
    return (_users_class if is_users else _objective_class)(config)(config, mesh, tokenizer)


def sample_format_of(config: Config) -> SampleFormat:
    return _objective_class(config).sample_format(config)


def _objective_class(config: Config) -> type[TrainingObjective]:
    """The one place that chooses a run's objective, and with it the format of its samples."""
    return BUILT_IN[config.objective.name] if config.model.objective is None else SampleLoss


def _users_class(config: Config) -> type[TrainingObjective]:
    provider = str(config.objective.provider)
    found = load_reference("objective.provider", provider)
    bases = found.__mro__ if isinstance(found, type) else ()
    if (name := next((n for n, base in EXTENSIBLE.items() if base in bases), None)) is None:
        raise InputError(
            f"objective.provider={provider} must extend api.Objective, api.DPO or api.GRPO"
        )
    if name != config.objective.name:
        raise InputError(
            f"objective.provider={provider} reads the data of objective={name}; set that"
        )
    return cast(type[TrainingObjective], found)
