"""The layers that transformer families share: an embedding, blocks and a head.

A family picks its `Parts` and an embedding, and `decoder` builds the layers. This is all of Llama:

    decoder(config, mesh, Embedding(config, mesh), Parts(RotaryAttention, norm=RMSNorm))

A user's `model.block` takes the place of `Block`, and gets the family's `Parts` in its config.
Between layers, activations are [batch, sequence, hidden].
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import LayerConfig, ModelConfig
from runner.config.references import load_reference
from runner.distributed.collectives import own_positions
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.errors import InputError
from runner.models.attention import HOOKS, Attention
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
    """What a family's blocks are made of. Each is a class, or a function that builds a module."""

    attention: ModuleFactory = Attention
    mlp: ModuleFactory = Mlp
    norm: ModuleFactory = LayerNorm
    # Where a residual branch has norms: on its input, and on its output.
    pre_norm: bool = True
    post_norm: bool = False
    # In a hybrid model, what the blocks with these numbers have in place of attention.
    mixers: Mapping[int, ModuleFactory] = field(default_factory=dict)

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
    """A transformer block: attention and an MLP, each with a residual connection.

    It is made of `parts` or, by default, of those that its family has put in `config`.
    """

    def __init__(self, config: LayerConfig, mesh: Mesh, parts: Parts | None = None) -> None:
        super().__init__()
        if (parts := parts or getattr(config, "parts", None)) is None:
            raise InputError(
                f"{type(self).__name__} is built outside a family, and so needs its parts, as in "
                "Block(config.for_layer(index), mesh, Parts(RotaryAttention, norm=RMSNorm))"
            )

        def norm(*, present: bool) -> nn.Module:
            return parts.norm(config, mesh) if present else nn.Identity()

        self.index, self.parallel_residual = config.index, config.parallel_residual
        self.attention_norm = norm(present=parts.pre_norm)
        self.attention = parts.mixers.get(config.index, parts.attention)(config, mesh)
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

    def prepare_value(self, value: Tensor, x: Tensor, batch: Batch) -> Tensor:
        """For subclasses: follows `Attention.prepare_value`, whatever the attention's class."""
        return value

    def prepare_output(self, mixed: Tensor, x: Tensor, batch: Batch) -> Tensor:
        """For subclasses: follows `Attention.prepare_output`, whatever the attention's class."""
        return mixed

    def __setattr__(self, name: str, value: Any) -> None:
        """The hooks also reach an attention that a subclass puts in place of the family's."""
        super().__setattr__(name, value)
        if name == "attention" and isinstance(value, Attention):
            for hook in _overridden_hooks(self):
                value.append_hook(hook, getattr(self, hook))


def _overridden_hooks(block: Block) -> list[str]:
    kind = type(block)
    return [hook for hook in HOOKS if getattr(kind, hook) is not getattr(Block, hook)]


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
    block = load_reference("model.block", config.block) if config.block else Block
    configs = (
        config.for_layer(i).model_copy(update={"parts": parts}) for i in range(config.layers)
    )
    blocks = {f"blocks.{own.index}": block(own, mesh) for own in configs}
    if config.block and (problem := _problem_of(list(blocks.values()), config)):
        raise InputError(f"model.block={config.block} {problem}")
    share_frequencies(blocks.values())
    return {"embedding": embedding, **blocks, "head": Head(config, mesh, parts.norm, embedding)}


def _problem_of(blocks: list[Any], config: ModelConfig) -> str | None:
    """Why a user's `blocks` can't run, or would ignore a part of what was asked for."""
    if not all(isinstance(block, nn.Module) for block in blocks):
        return "must build a module; start from api.Block"
    ours = [block for block in blocks if isinstance(block, Block)]
    asked = {"attention": config.attention, "mlp": config.mlp, "moe.experts": config.moe.experts}
    for key, value in asked.items():
        if value and not ours:
            return f"isn't an api.Block, so model.{key}={value} would have no effect"
    hooks = [hook for block in ours for hook in _overridden_hooks(block)]
    if hooks and not any(isinstance(m, Attention) for block in ours for m in block.modules()):
        return f"has a {hooks[0]}, which only an api.Attention calls, and this model has none"
    return None
