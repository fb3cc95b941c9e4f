"""Attention, with its heads shared out between the tensor-parallel ranks."""

import contextlib
import math

import torch
from torch import Tensor, nn

from runner.config.model import ModelConfig, RopeConfig
from runner.kernels.attention import attend
from runner.models.mlp import column_linear, row_linear
from runner.parallel.batch import Batch
from runner.parallel.dropout import fork_rng_per_rank
from runner.parallel.layers import ColumnParallelLinear, project
from runner.parallel.mesh import Mesh
from runner.parallel.partition import weight_count


class Attention(nn.Module):
    """Self-attention, causal unless `batch.mask` says otherwise. Heads may share their keys."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.dropout = mesh, config.attention_dropout
        self.head_size, self.width = config.head_width, config.heads * config.head_width
        self.scale = 1.0 if config.encoder_decoder else self.head_size**-0.5
        self.query = column_linear(self.width, config, mesh)
        self.key = column_linear(config.key_heads * self.head_size, config, mesh)
        self.value = column_linear(config.key_heads * self.head_size, config, mesh)
        self.out = row_linear(self.width, config, mesh)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query, key, value = self._heads(x, self.query, self.key, self.value)
        query, key = self.prepare(query, key, batch)
        if batch.cache is not None:
            key, value = batch.cache.extend(self, key, value)
        causal = batch.mask is None and query.size(2) == key.size(2)
        return self._mix(query, key, value, batch.mask, causal)

    def prepare(self, query: Tensor, key: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """For subclasses: change the new queries and keys, [batch, heads, sequence, head]."""
        return query, key

    def cost(self, length: int) -> float:
        return weight_count(self) + 2 * self.width * length

    def _heads(self, x: Tensor, *layers: ColumnParallelLinear) -> list[Tensor]:
        sizes = (-1, self.head_size)  # the method `unflatten` breaks the compiler in half precision
        return [torch.unflatten(y, -1, sizes).transpose(1, 2) for y in project(x, *layers)]

    def _mix(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        with fork_rng_per_rank(self.mesh.tp, query.device) if dropout else contextlib.nullcontext():
            mixed = attend(query, key, value, mask, dropout, causal=causal, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class RotaryAttention(Attention):
    """Turns each query and key by its position, pairing feature i with i + head / 2."""

    frequencies: Tensor

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        frequencies = _frequencies(config.rope, self.head_size)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def prepare(self, query: Tensor, key: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        angles = batch.positions[:, None, :, None] * self.frequencies
        cos, sin = angles.cos().tile(2), angles.sin()
        sin = torch.cat([-sin, sin], -1)

        def turn(x: Tensor) -> Tensor:
            return torch.addcmul(x * cos, x.roll(self.head_size // 2, -1), sin).to(x.dtype)

        return turn(query), turn(key)


class CrossAttention(Attention):
    """Attention to an encoder's output. While decoding, its keys and values stay in the cache."""

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        def project_encoded() -> tuple[Tensor, Tensor]:
            key, value = self._heads(batch.fields["encoded"], self.key, self.value)
            return key, value

        (query,) = self._heads(x, self.query)
        cache = batch.cache
        key, value = project_encoded() if cache is None else cache.remember(self, project_encoded)
        return self._mix(query, key, value, batch.mask, causal=False)


def _frequencies(rope: RopeConfig, head_size: int) -> Tensor:
    """Radians a position. Llama 3 slows those that turned only a few times in its first context."""
    frequencies = 1 / rope.theta ** (torch.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.original_positions / (2 * math.pi)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1))
