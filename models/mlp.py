"""The MLP, and the linear layers that read from the residual stream and write to it."""

import functools
import math
from collections.abc import Callable, Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.distributed.mesh import Mesh
from runner.nn.batch import Batch
from runner.nn.layers import ColumnParallelLinear, RowParallelLinear, project

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


def residual_std(config: ModelConfig) -> float:
    """GPT-2's scaled initialization, for the layers that write to the residual stream."""
    return config.init_std / math.sqrt(2 * config.layers)


def column_linear(width: int, config: ModelConfig, mesh: Mesh) -> ColumnParallelLinear:
    return ColumnParallelLinear(config.hidden, width, mesh, bias=config.bias, std=config.init_std)


def heads_linear(heads: int, config: ModelConfig, mesh: Mesh) -> ColumnParallelLinear:
    """The projection to queries, keys or values."""
    return ColumnParallelLinear(
        config.hidden,
        heads * config.head_width,
        mesh,
        bias=config.bias or config.qkv_bias,
        std=config.init_std,
        copies=copies_of_each(heads, mesh),
    )


def copies_of_each(heads: int, mesh: Mesh) -> int:
    """A head is never split. With more tp ranks than `heads`, several ranks hold each."""
    return max(1, mesh.tp.size // heads)


def row_linear(width: int, config: ModelConfig, mesh: Mesh) -> RowParallelLinear:
    return RowParallelLinear(width, config.hidden, mesh, bias=config.bias, std=residual_std(config))


class Mlp(nn.Module):
    """Two linear layers or, gated, three: with SiLU that is SwiGLU."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.activation = mesh.numerics.element_wise(ACTIVATIONS[config.activation])
        self.gate = column_linear(config.mlp_width, config, mesh) if config.gated else None
        self.up = column_linear(config.mlp_width, config, mesh)
        self.down = row_linear(config.mlp_width, config, mesh)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        gate, up = project(x, self.gate, self.up)
        return self.down(self.activation(gate) * up)
