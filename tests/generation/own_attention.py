"""A user's attention, which knows nothing of the cache."""

from runner.models.attention import Attention


class Forgetful(Attention):
    def forward(self, x, batch):
        return self._mix(*self._heads(x, self.query, self.key, self.value), None, causal=True)
