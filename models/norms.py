"""Norms. They compute in fp32, whatever the precision of the activations."""

from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.kernels.norms import layer_norm, rms_norm
from runner.parallel.initial import Initial
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter


class LayerNorm(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = parameter(config.hidden, initial=Initial(1.0))
        self.bias = parameter(config.hidden, initial=Initial()) if config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = parameter(config.hidden, initial=Initial(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class HeadNorm(nn.Module):
    """QK-norm: an RMSNorm over each head of [batch, heads, sequence, head], with one weight."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = parameter(config.head_width, initial=Initial(1.0), partial=True)

    def forward(self, x: Tensor) -> Tensor:
        # The result keeps the projection's order in memory, with the sequence before the heads.
        return rms_norm(x.transpose(1, 2), self.weight, self.eps).transpose(1, 2)
