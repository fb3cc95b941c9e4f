"""Finding the function that describes the configured model."""

from collections.abc import Callable, Mapping

from torch import nn

from runner.config.model import ModelConfig
from runner.config.references import load_reference
from runner.models.families.gpt import gpt
from runner.models.families.llama import llama
from runner.models.families.t5 import t5
from runner.parallel.mesh import Mesh

Provider = Callable[[ModelConfig, Mesh], Mapping[str, nn.Module]]

PROVIDERS: Mapping[str, Provider] = {"gpt": gpt, "llama": llama, "t5": t5}


def provider_of(config: ModelConfig) -> Provider:
    if config.provider is None:
        return PROVIDERS[config.name]
    provider: Provider = load_reference("model.provider", config.provider)
    return provider
