"""The layers that transformer families share."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.config.references import load_reference
from runner.models.attention import Attention
from runner.models.mlp import Mlp
from runner.models.moe import MixtureOfExperts
from runner.models.norms import LayerNorm
from runner.models.rope import share_frequencies
from runner.parallel.batch import Batch
from runner.parallel.collectives import own_positions
from runner.parallel.dropout import Dropout
from runner.parallel.head import VocabParallelHead
from runner.parallel.initial import Initial
from runner.parallel.layers import VocabParallelEmbedding
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter

Part = Callable[[ModelConfig, Mesh], nn.Module]


@dataclass(frozen=True)
class Parts:
    """The classes that a family's layers are made of."""

    attention: Part = Attention
    mlp: Part = Mlp
    norm: Part = LayerNorm

    def configured(self, config: ModelConfig) -> "Parts":
        """With experts, and the user's own classes, where `config` asks for them."""
        named = {part.name: getattr(config, part.name) for part in fields(self)}
        swaps = {key: load_reference(f"model.{key}", name) for key, name in named.items() if name}
        return replace(self, **{"mlp": MixtureOfExperts} if config.moe.experts else {}, **swaps)


class Embedding(nn.Module):
    """Token embeddings, without position embeddings."""

    def __init__(self, config: ModelConfig, mesh: Mesh, std: float | None = None) -> None:
        super().__init__()
        std = std or config.init_std
        self.tokens = VocabParallelEmbedding(config.vocabulary, config.hidden, mesh, std=std)
        self.dropout = Dropout(config.dropout, mesh)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.dropout(self.tokens(tokens), batch)


class EmbeddingWithPositions(Embedding):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.mesh = mesh
        initial = Initial(std=config.init_std)
        self.positions = parameter(config.positions, config.hidden, initial=initial)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        positions = F.embedding(own_positions(batch.positions, self.mesh), self.positions)
        return self.dropout(self.tokens(tokens) + positions, batch)


class Block(nn.Module):
    """A pre-norm transformer block: attention and an MLP, each with a residual connection."""

    def __init__(self, config: ModelConfig, mesh: Mesh, parts: Parts) -> None:
        super().__init__()
        self.attention_norm = parts.norm(config, mesh)
        self.attention = parts.attention(config, mesh)
        self.attention_dropout = Dropout(config.dropout, mesh)
        self.mlp_norm = parts.norm(config, mesh)
        self.mlp = parts.mlp(config, mesh)
        self.mlp_dropout = Dropout(config.dropout, mesh)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.feed_forward(self.attend(x, batch), batch)

    def attend(self, x: Tensor, batch: Batch) -> Tensor:
        return x.add(self.attention_dropout(self.attention(self.attention_norm(x), batch), batch))

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x.add(self.mlp_dropout(self.mlp(self.mlp_norm(x), batch), batch))


class Head(nn.Module):
    """The final norm and the output projection, whose weight may be tied to the embedding's."""

    def __init__(self, config: ModelConfig, mesh: Mesh, norm: Part, embedding: Embedding) -> None:
        super().__init__()
        self.norm = norm(config, mesh)
        self.output = VocabParallelHead(config.vocabulary, config.hidden, mesh, std=config.init_std)
        if config.tied:
            self.output.weight = embedding.tokens.weight

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.norm(x), batch.labels)


def decoder(
    config: ModelConfig, mesh: Mesh, embedding: Embedding, parts: Parts
) -> dict[str, nn.Module]:
    """The layers of a decoder-only model."""
    parts = parts.configured(config)
    blocks = {f"blocks.{index}": Block(config, mesh, parts) for index in range(config.layers)}
    share_frequencies(blocks.values())
    return {"embedding": embedding, **blocks, "head": Head(config, mesh, parts.norm, embedding)}
