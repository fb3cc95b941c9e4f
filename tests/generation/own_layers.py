"""A user's layers, which know nothing of the cache."""

import torch.nn.functional as F

from runner.models.attention import Attention
from runner.models.mlp import Mlp


class Forgetful(Attention):
    def forward(self, x, batch):
        return self._mix(*self._heads(x, self.query, self.key, self.value), None, causal=True)


class ShiftedMlp(Mlp):
    def forward(self, x, batch):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)), batch)
