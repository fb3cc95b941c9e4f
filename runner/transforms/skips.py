"""Routing the tensors that layers pass to later ones (`nn/skips.py`)."""

from runner.config.schema import Config
from runner.models.describe import Layers, ModelTransform
from runner.nn.skips import add_routes


def route_skips(layers: Layers, config: Config) -> None:
    add_routes(layers)


TRANSFORM = ModelTransform(route_skips, order=10)  # after the transforms that add modules
