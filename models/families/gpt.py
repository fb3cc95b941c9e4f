"""GPT-2: learned positions, layer norm and biases."""

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.models.blocks import Embedding, Parts, decoder
from runner.parallel.batch import Batch
from runner.parallel.collectives import own_positions
from runner.parallel.initial import Initial
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter


class EmbeddingWithPositions(Embedding):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.mesh = mesh
        initial = Initial(std=config.init_std)
        self.positions = parameter(config.positions, config.hidden, initial=initial)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        positions = F.embedding(own_positions(batch.positions, self.mesh), self.positions)
        return self.dropout.forward(self.tokens(tokens) + positions, batch)


def gpt(config: ModelConfig, mesh: Mesh) -> dict[str, nn.Module]:
    return decoder(config, mesh, EmbeddingWithPositions(config, mesh), Parts())
