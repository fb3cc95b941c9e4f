"""A user's layers, which know nothing of the cache."""

import torch.nn.functional as F
from torch import nn

from runner import api
from runner.models.attention import Attention
from runner.models.mlp import Mlp
from runner.models.norms import LayerNorm


class Forgetful(Attention):
    def forward(self, x, batch):
        query, key, value = self._heads(x, self.query, self.key, self.value)
        return self._output(F.scaled_dot_product_attention(query, key, value, is_causal=True))


class ShiftedMlp(Mlp):
    def forward(self, x, batch):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)), batch)


class FaintlyLaggingMlp(Mlp):
    """Too far back for a short probe, and too faint to stand out from bf16's rounding."""

    def forward(self, x, batch):
        lagged = F.pad(x, (0, 0, 9, 0))[:, : x.size(1)]
        return super().forward(x + 0.05 * lagged, batch)


class PoolingMlp(Mlp):
    """It would read a shorter row's padding."""

    def forward(self, x, batch):
        return super().forward(x + 3 * x.mean(1, keepdim=True), batch)


class ShiftedNorm(LayerNorm):
    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


class ShiftingHead(nn.Module):
    def __init__(self, config, mesh, embedding):
        super().__init__()
        self.head = api.Head(config, mesh, api.RMSNorm, embedding)

    def forward(self, x, batch):
        return self.head(x + 2 * F.pad(x, (0, 0, 1, -1)), batch)


def shifting(config, mesh):
    embedding = api.Embedding(config, mesh)
    return {"embedding": embedding, "head": ShiftingHead(config, mesh, embedding)}
