"""U-net skips: each block of the second half also reads the output of its mirror in the first."""

from runner import api


class UNetBlock(api.Block):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        index, mirror = config.index, config.layers - 1 - config.index
        self.send = api.Send(f"output {index}") if index < mirror else None
        self.receive = api.Receive(f"output {mirror}") if index > mirror else None
        self.skip_gain = api.parameter(initial=api.Initial(0.0)) if index > mirror else None

    def forward(self, x, batch):
        if self.receive is not None:
            x = x + self.skip_gain * self.receive(batch)
        x = super().forward(x, batch)
        return x if self.send is None else self.send(x, batch)
