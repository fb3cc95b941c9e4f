"""A recurrent mixer that uses everything that a `Layer` can declare, for every second block."""

import torch
from torch import nn

from runner import api
from runner.nn.layer import Layer


class RunningMean(Layer):
    """Each token gets the mean of those so far, plus a shift that grows with the tokens seen."""

    unsupported = {
        "cp": "each token needs the sum of all before it",
        "sequence_parallel": "each token needs the sum of all before it",
    }
    statistics = ["mixer/position"]

    def __init__(self, config):
        super().__init__()
        self.linear = nn.Linear(config.hidden, config.hidden, bias=False)
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x, batch):
        def advance(state):
            sums = x.cumsum(1) + (0 if state is None else state[0][:, None])
            return sums, (sums[range(len(x)), [n - 1 for n in batch.cache.lengths]],)

        sums = x.cumsum(1) if batch.cache is None else batch.cache.recur(self, advance)
        if self.training:
            batch.record("mixer/position", batch.positions.expand(len(x), -1).sum().float())
            batch.count(self, torch.tensor([x.shape[:2].numel()], device=x.device))
        return self.linear(sums / (batch.positions[..., None] + 1) + 1e-4 * self.seen)

    def cost(self, length):
        return self.linear.weight.numel() + 1000

    def after_step(self, counts):
        self.seen += counts


def hybrid(config, mesh):
    return RunningMean(config) if config.index % 2 else api.RotaryAttention(config, mesh)
