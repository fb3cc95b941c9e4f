"""Load balancing without a loss, as in DeepSeek-V3: a bias on each router's choice of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.config.model import ModelConfig
from runner.models.moe import MixtureOfExperts
from runner.nn.experts import TOKEN_COUNTS
from runner.pipeline.model import Model

Record = tuple[str, Tensor]


class ExpertBiases:
    """Raises the bias of each expert that got fewer tokens than the mean, and lowers the others'.

    The counts are integers over the global batch, so the layout doesn't change them.
    """

    def __init__(self, model: Model, config: ModelConfig) -> None:
        self.config, self.replicas = config, model.mesh.replicas
        modules = (module for stage in model.stages() for module in stage.modules())
        self.biases = {  # this rank's, by layer; that of a frozen router stays as it is
            module.config.index: module.router.bias
            for module in modules
            if isinstance(module, MixtureOfExperts)
            if module.router.bias is not None and module.router.weight.requires_grad
        }
        self._recorded: list[Tensor] = []

    def take_counts(self, records: Sequence[Record]) -> list[Record]:
        """Keep the token counts among a step's `records`, and return the other records."""
        self._recorded = [value for name, value in records if name == TOKEN_COUNTS]
        return [(name, value) for name, value in records if name != TOKEN_COUNTS]

    def update(self) -> None:
        """Move the biases by the last step's counts, with one all-reduce and no host sync."""
        if not self.biases or not self._recorded:
            return
        moe, recorded = self.config.moe, torch.stack(self._recorded)
        counts = recorded.new_zeros(self.config.layers, moe.experts)
        self.replicas.all_reduce_(counts.index_add_(0, recorded[:, 0], recorded[:, 1:]))
        changes = (counts.sum(1, keepdim=True) - moe.experts * counts).sign() * moe.bias_rate
        torch._foreach_add_(list(self.biases.values()), [changes[layer] for layer in self.biases])
