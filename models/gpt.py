"""GPT-2: learned positions, layer norm and biases."""

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.models.blocks import Block, Head
from runner.parallel.batch import Batch
from runner.parallel.collectives import own_positions
from runner.parallel.dropout import Dropout
from runner.parallel.initial import Initial
from runner.parallel.layers import VocabParallelEmbedding
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        std = config.init_std
        self.tokens = VocabParallelEmbedding(config.vocabulary, config.hidden, mesh, std=std)
        self.positions = parameter(config.positions, config.hidden, initial=Initial(std=std))
        self.dropout = Dropout(config.dropout, mesh)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        positions = F.embedding(own_positions(batch.positions, self.mesh), self.positions)
        return self.dropout.forward(self.tokens(tokens) + positions, batch)


def gpt(config: ModelConfig, mesh: Mesh) -> dict[str, nn.Module]:
    embedding = Embedding(config, mesh)
    blocks = {f"blocks.{index}": Block(config, mesh) for index in range(config.layers)}
    return {"embedding": embedding, **blocks, "head": Head(config, mesh, embedding.tokens.weight)}
