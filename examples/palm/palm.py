"""A model like PaLM, in which attention and the MLP work side by side on one norm's output."""

from torch import Tensor, nn

from runner import api


class SquaredReluMlp(nn.Module):
    def __init__(self, config: api.ModelConfig, mesh: api.Mesh) -> None:
        super().__init__()
        width = config.options.get("expansion", 4) * config.hidden
        self.up = api.ColumnParallelLinear(config.hidden, width, mesh, bias=False)
        self.down = api.RowParallelLinear(width, config.hidden, mesh, bias=False)

    def forward(self, x: Tensor, batch: api.Batch) -> Tensor:
        return self.down(self.up(x).relu().square())


class ParallelBlock(nn.Module):
    def __init__(self, config: api.ModelConfig, mesh: api.Mesh) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden)
        self.attention = api.RotaryAttention(config, mesh)
        self.mlp = SquaredReluMlp(config, mesh)
        self.dropout = api.Dropout(config.dropout, mesh)

    def forward(self, x: Tensor, batch: api.Batch) -> Tensor:
        y = self.norm(x.float()).to(x.dtype)
        return x + self.dropout(self.attention(y, batch) + self.mlp(y, batch), batch)


def palm(config: api.ModelConfig, mesh: api.Mesh) -> dict[str, nn.Module]:
    embedding = api.Embedding(config, mesh)
    blocks = {f"blocks.{index}": ParallelBlock(config, mesh) for index in range(config.layers)}
    head = api.Head(config, mesh, api.LayerNorm, embedding)
    return {"embedding": embedding, **blocks, "head": head}
