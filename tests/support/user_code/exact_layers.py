"""Users' layers for the tests of `train.exact`."""

import torch
import torch.nn.functional as F
from torch import nn

from runner import api


class OwnAttention(nn.Module):
    """Written with PyTorch's own functions, with a gain that all heads share."""

    def __init__(self, config, mesh):
        super().__init__()
        self.size, width = config.head_width, config.heads * config.head_width
        self.qkv = api.ColumnParallelLinear(config.hidden, 3 * width, mesh)
        self.gain = api.parameter(self.size, initial=api.Initial(1.0), partial=True)
        self.out = api.RowParallelLinear(width, config.hidden, mesh)

    def forward(self, x, batch):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 3, self.size)).permute(3, 0, 2, 1, 4).unbind()
        q = F.rms_norm(q, (self.size,)) * self.gain
        mixed = F.scaled_dot_product_attention(q, torch.tanh(k), F.mish(v), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SummingMlp(api.Mlp):
    def forward(self, x, batch):
        y = self.up(x)
        return self.down(y - y.mean(1, keepdim=True))


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


class FunctionMlp(api.Mlp):
    def forward(self, x, batch):
        return self.down(Doubled.apply(self.up(x)))


def huge_loss(logits, batch):
    return 1e9 * F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten(), reduction="sum")


class FlipOneBit(api.Callback):
    """As faulty memory would: the lowest bit of one weight, on the last rank, after step 2."""

    def on_step(self, run):
        mesh = run.model.mesh
        if run.step == 2 and mesh.rank == mesh.world.size - 1:
            weight = dict(run.model.named_parameters())["blocks.1.mlp.up.weight"]
            weight.view(torch.int32)[3, 5] ^= 1
