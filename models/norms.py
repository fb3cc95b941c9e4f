"""Norms. They compute in fp32, whatever the precision of the activations."""

import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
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
        normed = F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.eps)
        return normed.to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = parameter(config.hidden, initial=Initial(1.0))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps).to(x.dtype)
