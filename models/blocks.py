"""The parts that transformer families share."""

import functools
import math
from collections.abc import Callable, Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.parallel.batch import Batch
from runner.parallel.dropout import Dropout
from runner.parallel.head import VocabParallelHead
from runner.parallel.initial import Initial
from runner.parallel.layers import ColumnParallelLinear, RowParallelLinear, project
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def residual_std(config: ModelConfig) -> float:
    """Layers that write to the residual stream start smaller, so that depth doesn't inflate it."""
    return config.init_std / math.sqrt(2 * config.layers)


class LayerNorm(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = parameter(config.hidden, initial=Initial(1.0))
        self.bias = parameter(config.hidden, initial=Initial())

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps).to(
            x.dtype
        )


class Attention(nn.Module):
    """Causal self-attention. Each tensor-parallel rank computes some of the heads."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        hidden, std = config.hidden, config.init_std
        self.head_size, self.dropout = hidden // config.heads, config.attention_dropout
        self.query = ColumnParallelLinear(hidden, hidden, mesh, std=std)
        self.key = ColumnParallelLinear(hidden, hidden, mesh, std=std)
        self.value = ColumnParallelLinear(hidden, hidden, mesh, std=std)
        self.out = RowParallelLinear(hidden, hidden, mesh, std=residual_std(config))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query, key, value = (  # [batch, heads, sequence, head]
            y.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for y in project(x, self.query, self.key, self.value)
        )
        if batch.cache is not None:
            key, value = batch.cache.extend(self, key, value)
        mixed = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=batch.mask,
            is_causal=batch.mask is None and query.size(2) == key.size(2),
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.out.forward(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        width = config.ffn_hidden or 4 * config.hidden
        self.activation = ACTIVATIONS[config.activation]
        self.up = ColumnParallelLinear(config.hidden, width, mesh, std=config.init_std)
        self.down = RowParallelLinear(width, config.hidden, mesh, std=residual_std(config))

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down.forward(self.activation(self.up(x)))


class Block(nn.Module):
    """Attention and an MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.attention_norm = LayerNorm(config, mesh)
        self.attention = Attention(config, mesh)
        self.attention_dropout = Dropout(config.dropout, mesh)
        self.mlp_norm = LayerNorm(config, mesh)
        self.mlp = Mlp(config, mesh)
        self.mlp_dropout = Dropout(config.dropout, mesh)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x.add(self.attention_dropout(self.attention(self.attention_norm(x), batch), batch))
        return x.add(self.mlp_dropout(self.mlp(self.mlp_norm(x), batch), batch))


class Head(nn.Module):
    """The final norm and the scores over the vocabulary, optionally with the embedding's weight."""

    def __init__(self, config: ModelConfig, mesh: Mesh, embedding: nn.Parameter) -> None:
        super().__init__()
        self.norm = LayerNorm(config, mesh)
        self.output = VocabParallelHead(config.vocabulary, config.hidden, mesh, std=config.init_std)
        if config.tied:
            self.output.weight = embedding

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output.forward(self.norm(x), batch.labels)
