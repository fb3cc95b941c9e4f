"""A learned gain on each feature that the MLP adds to the residual stream."""

from runner import api


class GatedBlock(api.Block):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.mlp_gain = api.parameter(config.hidden, initial=api.Initial(1.0))

    def forward(self, x, batch):
        x = x + self.attention_branch(x, batch)
        return x + self.mlp_gain * self.mlp_branch(x, batch)
