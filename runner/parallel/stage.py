"""A stage: the consecutive layers of a model that one rank runs."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.kernels.precision import autocast
from runner.parallel.batch import Batch
from runner.parallel.dropout import generator_of
from runner.parallel.initial import key_of

Activations = Tensor | tuple[Tensor, ...]
Loss = Callable[[Tensor, Batch], Tensor]  # from the logits to a sum over the valid tokens


class Stage(nn.Module):
    """Runs each layer as `layer(x, batch)`. The model's first layer gets the tokens as `x`."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        *,
        last: bool,
        seed: int,
        dtype: torch.dtype = torch.float32,
        recompute: bool = False,
        loss: Loss | None = None,
    ) -> None:
        super().__init__()
        self.names = list(layers)
        self.layers = nn.ModuleList(layers.values())
        self.last, self.seed, self.dtype, self.recompute = last, seed, dtype, recompute
        self.loss = loss  # to train on, in place of the head's cross-entropy

    def forward(
        self, inputs: tuple[Tensor, ...], batch: Batch
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """The activations for the next stage, or the head's result, and any auxiliary losses."""
        x: Activations = inputs[0] if len(inputs) == 1 else inputs or batch.tokens
        batch = batch.with_fields()  # what layers derive and keep in it lasts only for this pass
        batch.losses = losses = list[Tensor]()
        for name, layer in zip(self.names, self.layers, strict=True):
            is_head = self.last and name == self.names[-1]
            if self.recompute and self.training and not is_head:
                x = checkpoint(
                    self._run, name, layer, x, batch, use_reentrant=False, preserve_rng_state=False
                )
            elif self.loss is not None and self.training and is_head:
                logits = self._run(name, layer, x, batch.with_fields(labels=None))
                x = self.loss(cast(Tensor, logits), batch)
            else:
                x = self._run(name, layer, x, batch)
            if not is_head:  # after every layer, so that the cuts between stages don't matter
                x = self._round(x) if isinstance(x, Tensor) else tuple(map(self._round, x))
        batch.losses = None
        return (x,) if isinstance(x, Tensor) else x, losses

    def _run(self, name: str, layer: nn.Module, x: Activations, batch: Batch) -> Activations:
        device = batch.tokens.device
        if self.training:  # whatever draws from PyTorch's own generator then repeats after a resume
            generator_of(device).manual_seed(key_of(self.seed, batch.key, name))
        with autocast(self.dtype, device):
            result: Activations = layer(x, batch)
        return result

    def _round(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if x.is_floating_point() else x
