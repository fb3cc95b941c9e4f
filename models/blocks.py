"""The layers that transformer families share: an embedding, blocks and a head.

A family picks its `Parts` and an embedding, and `decoder` builds the layers. This is all of Llama:

    decoder(config, mesh, Embedding(config, mesh), Parts(RotaryAttention, norm=RMSNorm))

Between layers, activations are [batch, sequence, hidden].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import LayerConfig, ModelConfig
from runner.config.references import load_reference
from runner.distributed.collectives import own_positions
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.models.attention import Attention
from runner.models.mlp import Mlp
from runner.models.moe import MixtureOfExperts
from runner.models.norms import LayerNorm
from runner.models.rope import share_frequencies
from runner.nn.batch import Batch
from runner.nn.dropout import Dropout
from runner.nn.head import VocabParallelHead
from runner.nn.layer import Layer
from runner.nn.layers import VocabParallelEmbedding
from runner.pipeline.objective import Readout

ModuleFactory = Callable[[ModelConfig, Mesh], nn.Module]


@dataclass(frozen=True)
class Parts:
    """What a family's blocks are made of. Each is a class, or a function that builds a module.

    It gets that block's `LayerConfig`, so a hybrid model picks its mixer by `config.index`.
    """

    attention: ModuleFactory = Attention
    mlp: ModuleFactory = Mlp
    norm: ModuleFactory = LayerNorm
    # Where a residual branch has norms: on its input, and on its output.
    pre_norm: bool = True
    post_norm: bool = False

    def configured(self, config: ModelConfig) -> "Parts":
        """With the user's own classes, where `config` names any."""
        named = {key: getattr(config, key) for key in ("attention", "mlp", "norm")}
        swaps = {key: load_reference(f"model.{key}", name) for key, name in named.items() if name}
        return replace(self, **swaps)


class Embedding(Layer):
    """Token embeddings, without position embeddings."""

    def __init__(self, config: ModelConfig, mesh: Mesh, std: float | None = None) -> None:
        super().__init__()
        std = std or config.init_std
        self.tokens = VocabParallelEmbedding(config.vocabulary, config.hidden, mesh, std=std)
        self.dropout = Dropout(config.dropout, mesh)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.dropout(self.tokens(tokens), batch)


class ScaledEmbedding(Embedding):
    """Token embeddings times sqrt(hidden). A tied head uses the weight unscaled."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.scale = config.hidden**0.5

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.dropout(self.tokens(tokens) * self.scale, batch)


class EmbeddingWithPositions(Embedding):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.mesh = mesh
        initial = Initial(std=config.init_std)
        self.positions = parameter(config.positions, config.hidden, initial=initial)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        positions = F.embedding(own_positions(batch.positions, self.mesh), self.positions)
        return self.dropout(self.tokens(tokens) + positions, batch)


class Block(Layer):
    """A transformer block: attention and an MLP, each with a residual connection."""

    def __init__(self, config: LayerConfig, mesh: Mesh, parts: Parts) -> None:
        super().__init__()

        def norm(*, present: bool) -> nn.Module:
            return parts.norm(config, mesh) if present else nn.Identity()

        self.index, self.parallel_residual = config.index, config.parallel_residual
        self.attention_norm = norm(present=parts.pre_norm)
        self.attention = parts.attention(config, mesh)
        self.attention_post_norm = norm(present=parts.post_norm)
        self.attention_dropout = Dropout(config.dropout, mesh)
        self.mlp_norm = norm(present=parts.pre_norm)
        self.mlp = MixtureOfExperts(config, mesh) if config.moe.experts else parts.mlp(config, mesh)
        self.mlp_post_norm = norm(present=parts.post_norm)
        self.mlp_dropout = Dropout(config.dropout, mesh)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = x + self.attention_branch(x, batch)
        return attended + self.mlp_branch(x if self.parallel_residual else attended, batch)

    def attention_branch(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.attention(self.attention_norm(x), batch)
        return self.attention_dropout(self.attention_post_norm(y), batch)

    def mlp_branch(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.mlp(self.mlp_norm(x), batch)
        return self.mlp_dropout(self.mlp_post_norm(y), batch)


class Head(Layer):
    """The final norm and the output projection, whose weight may be tied to the embedding's."""

    takes_readout = True

    def __init__(
        self, config: ModelConfig, mesh: Mesh, norm: ModuleFactory, embedding: Embedding
    ) -> None:
        super().__init__()
        self.norm = norm(config, mesh)
        self.output = VocabParallelHead(
            config.vocabulary,
            config.hidden,
            mesh,
            std=config.init_std,
            logit_cap=config.logit_cap,
            z_loss=config.z_loss,
        )
        if config.tied:
            self.output.weight = embedding.tokens.weight

    def forward(self, x: Tensor, batch: Batch, readout: Readout | None = None) -> Tensor:
        return self._project(self.norm(x), batch, readout)

    def _project(self, x: Tensor, batch: Batch, readout: Readout | None) -> Tensor:
        return self.output(x, batch.labels, batch) if readout is None else readout(self.output, x)


def decoder(
    config: ModelConfig, mesh: Mesh, embedding: Embedding, parts: Parts
) -> dict[str, nn.Module]:
    """The layers of a decoder-only model."""
    parts = parts.configured(config)
    blocks = {f"blocks.{i}": Block(config.for_layer(i), mesh, parts) for i in range(config.layers)}
    share_frequencies(blocks.values())
    return {"embedding": embedding, **blocks, "head": Head(config, mesh, parts.norm, embedding)}
