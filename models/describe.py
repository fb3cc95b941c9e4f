"""Finding the function that describes the configured model."""

from collections.abc import Callable, Mapping
from typing import cast

from torch import nn

from runner.config.model import ModelConfig
from runner.config.references import load_reference
from runner.distributed.mesh import Mesh

Provider = Callable[[ModelConfig, Mesh], Mapping[str, nn.Module]]


def provider_of(config: ModelConfig) -> Provider:
    own = config.provider and load_reference("model.provider", config.provider)
    return cast(Provider, own or config.family.provider)
