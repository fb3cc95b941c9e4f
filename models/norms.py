"""Norms. They compute in fp32, whatever the precision of the activations."""

import torch
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.kernels.norms import layer_norm, rms_norm
from runner.models.mlp import copies_of_each


class Norm(nn.Module):
    """What norms share: an epsilon, and a gain that starts at 1."""

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.eps, self.zero_centered = mesh, config.norm_eps, config.zero_centered_norms
        self._initial = Initial(0.0 if self.zero_centered else 1.0)

    def _gain(self) -> Tensor:
        return self.weight + 1 if self.zero_centered else self.weight


class LayerNorm(Norm):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.weight = parameter(config.hidden, initial=self._initial)
        self.bias = parameter(config.hidden, initial=Initial()) if config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(self.mesh.numerics.as_replicated(x), self._gain(), self.bias, self.eps)


class RMSNorm(Norm):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.weight = parameter(config.hidden, initial=self._initial)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(self.mesh.numerics.as_replicated(x), self._gain(), self.eps)


def qk_norm(heads: int, config: ModelConfig, mesh: Mesh) -> nn.Module | None:
    """The norm that `model.qk_norm` asks for, over [batch, this rank's heads, sequence, head]."""
    if config.qk_norm == "projection":
        return ProjectionNorm(heads, config, mesh)
    return HeadNorm(config, mesh) if config.qk_norm else None


class HeadNorm(Norm):
    """An RMSNorm over each head. The heads of all tp ranks share its weight."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        self.weight = parameter(config.head_width, initial=self._initial, partial=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.mesh.numerics.map_slices(self._normalize, x, owners=[self])

    def _normalize(self, x: Tensor) -> Tensor:
        # The result keeps the projection's order in memory, with the sequence before the heads.
        return rms_norm(x.transpose(1, 2), self._gain(), self.eps).transpose(1, 2)


class ProjectionNorm(Norm):
    """An RMSNorm over all `heads` together. The tp ranks all-reduce one number a token."""

    def __init__(self, heads: int, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        width, copies = heads * config.head_width, copies_of_each(heads, mesh)
        self.weight = parameter(width, initial=self._initial, split=(0, mesh.tp), copies=copies)

    def forward(self, x: Tensor) -> Tensor:
        numerics = self.mesh.numerics
        if numerics.slices == 1:
            return _as_heads(rms_norm(_as_features(x), self._gain(), self.eps), x)
        mean = numerics.enter_region(numerics.reduce_slices(self._share_of_mean, x))
        return numerics.map_slices(self._scale, x, mean, owners=[self])

    def _share_of_mean(self, x: Tensor) -> Tensor:
        """All ranks have equally many features, so the mean square is the mean of theirs."""
        features = _as_features(x)
        norms = torch.linalg.vector_norm(features, dim=-1, keepdim=True, dtype=torch.float32)
        result: Tensor = norms.square() / (self.mesh.numerics.slices * features.size(-1))
        return result

    def _scale(self, x: Tensor, mean: Tensor) -> Tensor:
        y = _as_features(x) * (mean + self.eps).rsqrt() * self._gain()
        return _as_heads(y.to(x.dtype), x)


def _as_features(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _as_heads(features: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(features, -1, (like.size(1), -1)).transpose(1, 2)
