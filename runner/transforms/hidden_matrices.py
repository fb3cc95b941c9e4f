"""Marking the hidden matrices: those that Muon, or a user's optimizer, sees whole."""

from dataclasses import replace

from torch import nn

from runner.config.schema import Config
from runner.distributed.placement import place, placement_of
from runner.models.describe import Layers, ModelTransform
from runner.nn.layers import VocabParallelEmbedding
from runner.pipeline.own_forward import OwnForward


def mark_hidden_matrices(layers: Layers, config: Config) -> None:
    """They are the matrices of the linear layers between the model's first layer and its last.

    Routers, lookup tables and a weight that is tied to a table are none.
    """
    first, *middle, last = layers.values()
    middle = [layer for layer in middle if not isinstance(layer, OwnForward)]  # it marks its own
    excluded, linear = {*first.parameters(), *last.parameters()}, set[nn.Parameter]()
    for module in (module for layer in middle for module in layer.modules()):
        own = set(module.parameters(recurse=False))
        is_parallel = any(placement_of(weight).cast_to_compute_dtype for weight in own)
        if isinstance(module, nn.Embedding | VocabParallelEmbedding):
            excluded |= own
        elif is_parallel or isinstance(module, nn.Linear):
            linear |= own
    for weight in linear - excluded:
        placement = placement_of(weight)
        if len(placement.shape) - placement.stacked == 2:
            place(weight, replace(placement, hidden=True))


TRANSFORM = ModelTransform(mark_hidden_matrices, order=10)
