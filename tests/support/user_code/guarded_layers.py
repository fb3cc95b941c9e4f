"""Layers as users write them: some that `train.exact` must take, and some that it must refuse."""

import torch
import torch.nn.functional as F
from torch import nn

from runner import api


class PlainAttention(nn.Module):
    """Grouped queries, written out with matmuls."""

    def __init__(self, config, mesh):
        super().__init__()
        self.size, width = config.head_width, config.heads * config.head_width
        self.query = api.ColumnParallelLinear(config.hidden, width, mesh)
        self.key = api.ColumnParallelLinear(config.hidden, width // 2, mesh)
        self.out = api.RowParallelLinear(width, config.hidden, mesh)
        self.unused_dropout = nn.Dropout(0.0)

    def heads(self, y):
        return y.unflatten(-1, (-1, self.size)).transpose(1, 2)

    def forward(self, x, batch):
        q, k = self.heads(self.query(x)), self.heads(self.key(x)).repeat_interleave(2, dim=1)
        future = q.new_ones(x.size(1), x.size(1)).triu(1).bool()
        weights = (q @ k.mT / self.size**0.5).masked_fill(future, -torch.inf).softmax(-1)
        mixed = self.unused_dropout(weights) @ k
        return self.out(mixed.transpose(1, 2).flatten(2)).type_as(q)


class FusedAttention(PlainAttention):
    """The same function, by PyTorch's kernel."""

    def forward(self, x, batch):
        q, k = self.heads(self.query(x)), self.heads(self.key(x))
        mixed = F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class HeadsInTheBatch(PlainAttention):
    def forward(self, x, batch):
        q = self.heads(self.query(x))
        mixed = F.scaled_dot_product_attention(*[q.flatten(0, 1)] * 3, is_causal=True)
        return self.out(mixed.view_as(q).transpose(1, 2).flatten(2))


class NoisyTransposedBlock(nn.Module):
    """It draws random numbers in validation too, and its output is transposed in memory."""

    def __init__(self, config):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(config.hidden))

    def forward(self, x, batch):
        return (x * self.gain + torch.randn(x.shape) * x.std(1, keepdim=True)).mT.contiguous().mT


def noisy(config, mesh):
    embedding = api.Embedding(config, mesh)
    blocks = {f"blocks.{i}": NoisyTransposedBlock(config) for i in range(config.layers)}
    head = api.Head(config, mesh, api.LayerNorm, embedding)
    return {"embedding": embedding, **blocks, "head": head}


class InnerMlp(api.Mlp):
    """`model.options.inner` picks what it does between its two layers."""

    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.inner, self.dropout = config.options["inner"], api.Dropout(0.1, mesh)

    def forward(self, x, batch):
        y = self.up(x)
        match self.inner:
            case "dropout":
                y = self.dropout(y, batch)
            case "softmax":
                y = y.unflatten(-1, (-1, 4)).softmax(1).flatten(2)
            case "layer_norm":
                y = F.layer_norm(y, y.shape[-1:])
            case "max":
                y = y - y.max(1, keepdim=True).values
            case "setitem":
                copy = torch.zeros(y.shape)
                copy[:] = y
                y = copy.cumsum(1)
        return self.down(y)


class BatchNorm(nn.BatchNorm1d):
    def __init__(self, config, mesh):
        super().__init__(config.hidden)

    def forward(self, x):
        return super().forward(x.mT).mT
