"""A stage: the consecutive layers of a model that one rank runs."""

import functools
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.kernels.precision import autocast
from runner.parallel.batch import Batch
from runner.parallel.dropout import generator_of
from runner.parallel.initial import key_of
from runner.parallel.objective import Head, Objective

Activations = Tensor | tuple[Tensor, ...]


class Stage(nn.Module):
    """Runs each layer as `layer(x, batch)`. The model's first layer gets the objective's inputs."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        *,
        last: bool,
        seed: int,
        objective: Objective,
        dtype: torch.dtype = torch.float32,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.names = list(layers)
        self.layers = nn.ModuleList(layers.values())
        self.last, self.seed, self.dtype, self.recompute = last, seed, dtype, recompute
        self.objective = objective

    def forward(
        self, inputs: tuple[Tensor, ...], batch: Batch
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """The activations for the next stage, or the head's result, and any auxiliary losses."""
        x: Activations = inputs[0] if len(inputs) == 1 else inputs or self.objective.inputs(batch)
        batch = batch.with_fields()  # what layers derive and keep in it lasts only for this pass
        batch.losses = losses = list[Tensor]()
        for name, layer in zip(self.names, self.layers, strict=True):
            is_head = self.last and name == self.names[-1]
            if self.recompute and self.training and not is_head:
                x = checkpoint(
                    self._run, name, layer, x, batch, use_reentrant=False, preserve_rng_state=False
                )
            elif is_head:
                head = cast(Head, functools.partial(self._run, name, layer, x))
                x = self.objective.loss(head, batch, training=self.training)
            else:
                x = self._run(name, layer, x, batch)
            if not is_head:  # after every layer, so that the cuts between stages don't matter
                x = self._round(x) if isinstance(x, Tensor) else tuple(map(self._round, x))
        batch.losses = None
        return (x,) if isinstance(x, Tensor) else x, losses

    def _run(self, name: str, layer: nn.Module, x: Activations, batch: Batch) -> Activations:
        device = self.objective.inputs(batch).device
        if self.training:  # whatever draws from PyTorch's own generator then repeats after a resume
            generator_of(device).manual_seed(key_of(self.seed, batch.key, name))
        with autocast(self.dtype, device):
            result: Activations = layer(x, batch)
        return result

    def _round(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if x.is_floating_point() else x
