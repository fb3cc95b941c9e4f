"""A learned gain on each feature that the MLP adds to the residual stream."""

from runner import api


class GatedBlock(api.Block):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.mlp_gain = api.parameter(config.hidden, initial=api.Initial(1.0))

    def mlp_branch(self, x, batch):
        return self.mlp_gain * super().mlp_branch(x, batch)
