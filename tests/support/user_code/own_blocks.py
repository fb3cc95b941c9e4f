"""Blocks as a researcher would write them, for `model.block`."""

import torch
from torch import nn

from runner import api


class Same(api.Block):
    def forward(self, x, batch):
        y = x + self.attention_branch(x, batch)
        return y + self.mlp_branch(x if self.parallel_residual else y, batch)


class Gated(api.Block):
    """New parameters of each kind. As `gain` starts at zero, they change nothing at first."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        config, mesh = args
        self.new_gain = nn.Parameter(torch.zeros(config.hidden))
        self.new_linear = nn.Linear(config.hidden, config.hidden)
        self.new_gate = api.ColumnParallelLinear(config.hidden, config.heads, mesh)
        self.new_strength = api.parameter(initial=api.Initial(), partial=True)

    def prepare_output(self, mixed, x, batch):
        return mixed * (1 + self.new_strength * self.new_gate(x).transpose(1, 2)[..., None].tanh())

    def forward(self, x, batch):
        return super().forward(x, batch) + self.new_gain * self.new_linear(x)


class GatedAttention(api.RotaryAttention):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.new_gain = api.parameter(initial=api.Initial(1.0), partial=True)

    def prepare_output(self, mixed, x, batch):
        return mixed * self.new_gain


class Relaying(api.Block):
    """A tuple between blocks, a name that each block sends anew, and a skip over several blocks."""

    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.is_first, self.is_last = config.index == 0, config.index == config.layers - 1
        self.send = api.Send("attended")
        self.receive = None if self.is_first else api.Receive("attended")
        self.send_input = api.Send("input") if self.is_first else None
        self.receive_input = api.Receive("input") if config.index in (1, 2) else None

    def forward(self, x, batch):
        x, total = (self.send_input(x, batch), x * 0) if self.is_first else x
        attended = self.send(self.attention_branch(x, batch).clone(), batch)
        attended *= 2  # which what was sent must not follow
        for receive in (self.receive, self.receive_input):
            attended = attended if receive is None else attended + receive(batch)
        x = x + attended
        x = x + self.mlp_branch(x, batch)
        return x + total if self.is_last else (x, total + attended)


class Misusing(api.Block):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.fault = config.options["fault"]
        self.send = api.Send("early")
        name = "erly" if self.fault == "name" else "early"
        self.receive = api.Receive(name) if config.index else None

    def forward(self, x, batch):
        for _ in range({"never": 0, "twice": 2}.get(self.fault, 1)):
            self.send(x, batch)
        if self.fault == "unkept":
            api.Receive("early")(batch)
        if self.receive is not None:
            skip = self.receive(batch)
            x = x + (skip.cumsum(1) if self.fault == "mixing" else skip)
        return super().forward(x, batch)


class Undeclared(api.Block):
    """It doesn't say that the values are split."""

    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.link = api.Receive("values") if config.index else api.Send("values")

    def prepare_value(self, value, x, batch):
        return value + self.link(batch) if self.index else self.link(value, batch)
