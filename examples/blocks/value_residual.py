"""A value residual: each later block mixes the first block's values into its own."""

from runner import api


class ValueResidualBlock(api.Block):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.send = api.Send("values", split=True) if config.index == 0 else None
        if self.send is None:
            self.receive = api.Receive("values")
            self.value_mix = api.parameter(initial=api.Initial(0.5), partial=True)

    def prepare_value(self, value, x, batch):
        if self.send is not None:
            return self.send(value, batch)
        return value + self.value_mix * (self.receive(batch) - value)
