"""`objective=dpo`: direct preference optimization (Rafailov et al., 2023)."""

import torch.nn.functional as F
from torch import Tensor

from runner.config.objective import DPO_BETA
from runner.data.post_training import PairFormat
from runner.train.objectives.log_probs import LogProbObjective, Tensors


class DPO(LogProbObjective):
    """A sample is a pair: its tensors are [pairs, 2, sequence], with the chosen side first."""

    sample_format = PairFormat
    per = "sample"
    logged = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")
    uses_reference = True

    @property
    def beta(self) -> float:
        return self.config.objective.beta or DPO_BETA

    def terms(self, log_probs: Tensor, samples: Tensors) -> Tensors:
        chosen, rejected = (self.beta * (log_probs - samples["reference"]).sum(-1)).unbind(1)
        margin = chosen - rejected
        return {
            "loss": -F.logsigmoid(margin),
            "reward_accuracy": margin > 0,
            "reward_margin": margin,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
