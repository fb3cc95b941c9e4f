"""Rotary position embeddings (RoPE)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from runner.config.model import ModelConfig, RopeConfig
from runner.models.attention import Attention
from runner.parallel.batch import Batch
from runner.parallel.mesh import Mesh


class RotaryAttention(Attention):
    """Attention with rotary position embeddings (RoPE), pairing feature i with i + head / 2."""

    frequencies: Tensor

    def __init__(self, config: ModelConfig, mesh: Mesh, *, causal: bool = True) -> None:
        super().__init__(config, mesh, causal=causal)
        frequencies = _frequencies(config.rope, self.head_size)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def prepare(self, query: Tensor, key: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        cos, sin = self.precompute(batch)

        def rotate(x: Tensor) -> Tensor:  # compiles to one pass, which a `cat` of halves may not
            halves = torch.unflatten(x, -1, (2, -1))
            return torch.addcmul(halves * cos, halves.flip(-2), sin).flatten(-2).to(x.dtype)

        return rotate(query), rotate(key)

    def precompute(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """cos and (-sin, sin), which broadcast to [batch, heads, sequence, 2, head / 2].

        Layers that share their `frequencies` compute them once for each micro-batch.
        """

        def compute() -> tuple[Tensor, Tensor]:
            angles = batch.positions[:, None, :, None, None] * self.frequencies
            sin = angles.sin()
            return angles.cos(), torch.cat([-sin, sin], -2)

        sources = self.frequencies, batch.fields.get("positions"), batch.fields.get("tokens")
        return batch.memo("rope", compute, *sources)


def share_frequencies(layers: Iterable[nn.Module]) -> None:
    """Give the rotary attentions in `layers` one `frequencies` tensor, where theirs are equal."""
    distinct: dict[tuple[float, ...], Tensor] = {}
    for module in (module for layer in layers for module in layer.modules()):
        if isinstance(module, RotaryAttention) and not isinstance(module.frequencies, nn.Parameter):
            values = tuple(module.frequencies.flatten().tolist())
            module.frequencies = distinct.setdefault(values, module.frequencies)


def _frequencies(rope: RopeConfig, head_size: int) -> Tensor:
    """RoPE's radians per position, with Llama 3's scaling of the low frequencies."""
    frequencies = 1 / rope.theta ** (torch.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.original_positions / (2 * math.pi)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1))
