"""A small diffusion transformer (DiT), which learns to draw discs by flow matching.

An image is 16 × 16 pixels, in 16 patches of 4 × 4. At time t the model reads
(1 - t) × image + t × noise, and predicts the velocity, noise - image.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import api

SIDE, PATCH = 16, 4
PATCHES, PIXELS = (SIDE // PATCH) ** 2, PATCH**2


class NoisyDiscs:
    """Sample i, with its time and its noise, depends on i alone, and so not on the layout."""

    def __init__(self, count: int, *seed: int) -> None:
        self.count, self.seed = count, seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict:
        random = np.random.default_rng([*self.seed, index])
        (y, x), radius = random.uniform(5, SIDE - 6, 2), random.uniform(2, 5)
        rows, columns = np.indices((SIDE, SIDE))
        image = np.clip(radius - np.hypot(rows - y, columns - x), -1, 1)
        clean = image.reshape(-1, PATCH, SIDE // PATCH, PATCH).swapaxes(1, 2).reshape(-1, PIXELS)
        time, noise = random.uniform(), random.standard_normal(clean.shape)
        return {"inputs": (1 - time) * clean + time * noise, "time": time, "target": noise - clean}


def discs(config, tokenizer, counts):
    """data.provider"""
    return NoisyDiscs(counts.train, 0, config.data_seed), NoisyDiscs(250, 1, 0), None


def squared_error(velocity: Tensor, batch: api.Batch) -> Tensor:
    """model.objective: one loss for each sample."""
    return (velocity - batch.fields["target"]).square().mean((1, 2))


class PatchEmbedding(nn.Module):
    def __init__(self, config: api.ModelConfig, mesh: api.Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.project = nn.Linear(PIXELS, config.hidden)
        self.positions = api.parameter(PATCHES, config.hidden, initial=api.Initial(std=0.5))

    def forward(self, patches: Tensor, batch: api.Batch) -> Tensor:
        positions = F.embedding(batch.positions, self.positions)
        return api.own_positions(self.project(patches) + positions, self.mesh)


class TimeNorm(nn.Module):
    """Adaptive layer norm (adaLN): its scale and shift are functions of the sample's time."""

    def __init__(self, config: api.ModelConfig) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, 1.5, 16), persistent=False)
        self.modulation = nn.Linear(32, 2 * config.hidden, bias=False)
        nn.init.zeros_(self.modulation.weight)

    def forward(self, x: Tensor, batch: api.Batch) -> Tensor:
        angles = batch.fields["time"][:, None, None] * self.frequencies
        scale, shift = self.modulation(torch.cat([angles.sin(), angles.cos()], -1)).chunk(2, -1)
        return (F.layer_norm(x.float(), x.shape[-1:]) * (1 + scale) + shift).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: api.ModelConfig, mesh: api.Mesh) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = TimeNorm(config), TimeNorm(config)
        self.attention = api.Attention(config, mesh, causal=False)
        self.mlp = api.Mlp(config, mesh)

    def forward(self, x: Tensor, batch: api.Batch) -> Tensor:
        x = x + self.attention(self.attention_norm(x, batch), batch)
        return x + self.mlp(self.mlp_norm(x, batch), batch)


class Velocity(nn.Module):
    def __init__(self, config: api.ModelConfig) -> None:
        super().__init__()
        self.norm = TimeNorm(config)
        self.project = nn.Linear(config.hidden, PIXELS)

    def forward(self, x: Tensor, batch: api.Batch) -> Tensor:
        return self.project(self.norm(x, batch))


def dit(config: api.ModelConfig, mesh: api.Mesh) -> dict[str, nn.Module]:
    """model.provider"""
    blocks = {f"blocks.{index}": Block(config, mesh) for index in range(config.layers)}
    return {"embedding": PatchEmbedding(config, mesh), **blocks, "head": Velocity(config)}
