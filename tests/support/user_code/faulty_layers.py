"""A user's layers that tensor or pipeline parallelism could turn into another model."""

import torch
from torch import nn

from runner import api


class ScaledMlp(nn.Module):
    """`scale` is applied to each rank's own features."""

    partial = True

    def __init__(self, config, mesh):
        super().__init__()
        self.up = api.ColumnParallelLinear(config.hidden, 64, mesh)
        self.down = api.RowParallelLinear(64, config.hidden, mesh)
        self.scale = api.parameter(1, initial=api.Initial(mean=1.0), partial=self.partial)

    def forward(self, x, batch):
        return self.down(self.up(x).relu() * self.scale)


class DriftingMlp(ScaledMlp):
    partial = False


class LateDriftingMlp(DriftingMlp):
    """`scale` has no gradient in the first step."""

    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.down = api.RowParallelLinear(64, config.hidden, mesh, std=0.0)


class ChunkingMlp(ScaledMlp):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.down = api.RowParallelLinear(32, config.hidden, mesh, std=0.0)  # which hides it

    def forward(self, x, batch):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(gate.sigmoid() * up)


class InterleavedMlp(ChunkingMlp):
    """Neighbouring features stay on one rank."""

    def forward(self, x, batch):
        gate, up = self.up(x).unflatten(-1, (-1, 2)).unbind(-1)
        return self.down(gate.sigmoid() * up)


class SoftmaxMlp(ScaledMlp):
    def forward(self, x, batch):
        return self.down(self.up(x).softmax(-1) * 64)


class LocalNormMlp(ScaledMlp):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.norm = nn.LayerNorm(64 // mesh.tp.size)

    def forward(self, x, batch):
        return self.down(self.norm(self.up(x)))


class ShiftingMlp(ScaledMlp):
    """It mixes positions where sequence parallelism splits them."""

    def forward(self, x, batch):
        return super().forward(x + nn.functional.pad(x, (0, 0, 1, -1)), batch)


class NoisyMlp(ScaledMlp):
    def forward(self, x, batch):
        return super().forward(x + torch.randn_like(x), batch)


class TupleBlock(nn.Module):
    """Like a block of `transformers`: `x[0]` of a bare tensor would be its first sample."""

    def __init__(self, config, mesh, wrap):
        super().__init__()
        self.mlp, self.wrap = api.Mlp(config, mesh), wrap

    def forward(self, x, batch):
        if self.wrap is None:
            assert len(x) == 1 or x[1].dtype == torch.bool
            return x[0] + self.mlp(x[0], batch)
        return self.wrap(x + self.mlp(x, batch))


def passing_tuples(config, mesh):
    """At four stages, tuples cross the first cut and the last."""
    embedding = api.Embedding(config, mesh)
    wraps = (lambda x: (x,), None, lambda x: (x, torch.tensor(True)), None)
    blocks = {f"blocks.{i}": TupleBlock(config, mesh, wrap) for i, wrap in enumerate(wraps)}
    for block in blocks.values():
        block.cost = 1e9
    head = api.Head(config, mesh, api.LayerNorm, embedding)
    return {"embedding": embedding, **blocks, "head": head}
