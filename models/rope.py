"""Rotary position embeddings (RoPE)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.config.rope import RopeConfig
from runner.distributed.mesh import Mesh
from runner.models.attention import Attention
from runner.nn.batch import Batch


class RotaryAttention(Attention):
    """Attention with rotary position embeddings (RoPE), in `transformers`' order of features.

    Of the n features that are rotated, which come first in a head, i pairs with i + n / 2.
    With `rope.interleaved` 2i pairs with 2i + 1, and `prepare` moves them to those places.
    """

    frequencies: Tensor

    def __init__(self, config: ModelConfig, mesh: Mesh, *, causal: bool = True) -> None:
        super().__init__(config, mesh, causal=causal)
        self._rotates, self._is_interleaved = config.rope.rotates, config.rope.interleaved
        self.magnitude = _magnitude(config.rope)
        self.scale *= config.rope.yarn_gain(config.rope.mscale_all_dim) ** 2
        frequencies = _frequencies(config.rope, config.rotary_width)
        self.register_buffer("frequencies", frequencies, persistent=False)
        # Local and global layers each keep their own memo. If one replaced the other's, backward
        # would recompute what forward had found there, which selective recomputation can't do.
        self._memo_name = f"rope {config.rope.theta} {config.rope.factor}"

    def prepare(self, query: Tensor, key: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self._rotates:
            return query, key
        cos, sin = self.precompute(batch)

        def rotate(x: Tensor) -> Tensor:
            if (width := cos.size(-1)) < x.size(-1):
                rotated, kept = x.split([width, x.size(-1) - width], -1)
                return torch.cat([rotate(rotated), kept], -1)
            if self._is_interleaved:
                x = torch.unflatten(x, -1, (-1, 2)).transpose(-1, -2).flatten(-2)
            # This compiles to one pass with vector loads. `flip` or `roll` loads single features.
            first, second = x.chunk(2, -1)
            return torch.addcmul(x * cos, torch.cat([second, first], -1), sin).to(x.dtype)

        return rotate(query), rotate(key)

    def precompute(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(cos, cos) and (-sin, sin), which broadcast to [batch, heads, sequence, n].

        Layers that share their `frequencies` compute them once for each micro-batch.
        """

        def compute() -> tuple[Tensor, Tensor]:
            angles = batch.positions[:, None, :, None] * self.frequencies
            cos, sin = angles.cos(), angles.sin()
            if self.magnitude != 1:
                cos, sin = cos * self.magnitude, sin * self.magnitude
            return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

        sources = self.frequencies, batch.fields.get("positions"), batch.fields.get("tokens")
        return batch.memo(self._memo_name, compute, *sources)


def share_frequencies(layers: Iterable[nn.Module]) -> None:
    """Give the rotary attentions in `layers` one `frequencies` tensor, where theirs are equal."""
    distinct: dict[tuple[float, ...], Tensor] = {}
    for module in (module for layer in layers for module in layer.modules()):
        if isinstance(module, RotaryAttention) and not isinstance(module.frequencies, nn.Parameter):
            values = module.magnitude, *module.frequencies.flatten().tolist()
            module.frequencies = distinct.setdefault(values, module.frequencies)


def _frequencies(rope: RopeConfig, width: int) -> Tensor:
    """Radians per position. Each is a blend of its plain value and of that over `rope.factor`."""
    plain = 1 / rope.theta ** (torch.arange(0, width, 2) / width)
    match rope.scaling:
        case "linear":
            kept = torch.zeros_like(plain)
        case "llama3":  # a ramp over how often a pair turns in the original context
            turns = plain * rope.original_positions / (2 * math.pi)
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        case "yarn":  # a ramp over the pairs' indices
            fast = max(math.floor(_pair_that_turns(rope.beta_fast, rope, width)), 0)
            slow = min(math.ceil(_pair_that_turns(rope.beta_slow, rope, width)), width - 1)
            kept = 1 - (torch.arange(width // 2) - fast) / (slow - fast or 1)
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1))


def _pair_that_turns(times: float, rope: RopeConfig, width: int) -> float:
    """The fractional index of the pair that turns so many `times` in the original context."""
    return width / 2 * math.log(rope.original_positions / (2 * math.pi * times), rope.theta)


def _magnitude(rope: RopeConfig) -> float:
    """What YaRN multiplies the rotated features by, besides what it multiplies all features by."""
    if rope.scaling != "yarn" or rope.factor == 1:
        return 1.0
    return rope.attention_factor or rope.yarn_gain(1) / rope.yarn_gain(rope.mscale_all_dim)
