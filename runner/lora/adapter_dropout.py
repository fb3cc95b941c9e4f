"""PEFT's `lora_dropout`, on each adapter's input, with masks that no layout changes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.distributed.mesh import Mesh
from runner.distributed.placement import Placement
from runner.errors import InputError
from runner.exact.regions import unchecked
from runner.nn.batch import Batch
from runner.nn.dropout import Dropout


class AdapterDropout(Dropout):
    """A linear layer isn't given the batch, so `precompute` notes whose samples come next."""

    def __init__(self, p: float, mesh: Mesh, weight: Placement) -> None:
        super().__init__(p, mesh)
        self.weight_placement = weight
        self.samples = Batch({})

    def precompute(self, batch: Batch) -> None:
        if self.training:
            self.samples = Batch({"sample_ids": batch.fields["sample_ids"]})
            self.samples.part = batch.part

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not self.training:
            return x
        if x.dim() != 3 or len(x) != len(self.samples.fields["sample_ids"]):
            raise InputError(
                "model.lora.dropout needs inputs of [batch, sequence, features], but a layer with "
                f"an adapter got {list(x.shape)}"
            )
        if self.mesh.exact_slices is None:
            return super().forward(x, self.samples)
        with unchecked():  # the view isn't marked as split, which `_elements` takes care of
            return super().forward(x.view_as(x), self.samples)

    def _elements(self, x: Tensor, batch: Batch) -> Tensor:
        weight = self.weight_placement
        if weight.split_dim != 1:
            return super()._elements(x, batch)
        # A row-parallel layer's input has some of the features of all the rank's tokens.
        own, device = weight.box[1], x.device
        tokens = batch.part.indices if batch.part else torch.arange(x.size(1), device=device)
        features = torch.arange(own.start, own.stop, device=device)
        return (tokens[:, None] * weight.shape[1] + features).flatten().int()


def pass_batch_to_dropout(layer: nn.Module) -> None:
    """Have each call of `layer` start with `precompute`, as that of a compiled layer does."""
    dropouts = [module for module in layer.modules() if isinstance(module, AdapterDropout)]

    def precompute(_: nn.Module, inputs: Sequence[Any]) -> None:
        if not torch.compiler.is_compiling():
            for dropout in dropouts:
                dropout.precompute(inputs[1])

    if dropouts:
        layer.register_forward_pre_hook(precompute)
