"""Finding the function that describes the configured model."""

from collections.abc import Callable, Mapping

from torch import nn

from runner.config.errors import InputError
from runner.config.model import ModelConfig
from runner.config.references import load_reference
from runner.models.gpt import gpt
from runner.parallel.mesh import Mesh

Provider = Callable[[ModelConfig, Mesh], Mapping[str, nn.Module]]

FAMILIES: Mapping[str, Provider] = {"gpt": gpt}


def provider_of(config: ModelConfig) -> Provider:
    if config.provider is not None:
        provider: Provider = load_reference("model.provider", config.provider)
        return provider
    if config.name not in FAMILIES:
        raise InputError(
            f"model.name={config.name} is not built in; pick one of {', '.join(FAMILIES)}, "
            "or name your own function in model.provider"
        )
    return FAMILIES[config.name]
