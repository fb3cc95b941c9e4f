"""Which parameters are hidden matrices: those that Muon, or a user's optimizer, sees whole."""

from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from runner.distributed.placement import place, placement_of
from runner.nn.layers import VocabParallelEmbedding


def mark_hidden_matrices(layers: Iterable[nn.Module]) -> None:
    """Mark the matrices of linear layers between the model's first layer and its last.

    Those include LoRA's factors, but not routers, lookup tables or a weight tied to a table.
    """
    first, *middle, last = layers
    excluded, linear = {*first.parameters(), *last.parameters()}, set[nn.Parameter]()
    for module in (module for layer in middle for module in layer.modules()):
        own = set(module.parameters(recurse=False))
        if isinstance(module, nn.Embedding | VocabParallelEmbedding):
            excluded |= own
        elif isinstance(module, nn.Linear) or any(
            placement_of(p).cast_to_compute_dtype for p in own
        ):
            linear |= own
    for weight in linear - excluded:
        placement = placement_of(weight)
        if len(placement.shape) - placement.stacked == 2:
            place(weight, replace(placement, hidden=True))
