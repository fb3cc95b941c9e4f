"""Refusing keys that would have no effect, where that shows only once the layers are built."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from runner.config import keys
from runner.config.model import ModelConfig
from runner.config.references import source_text
from runner.config.request import suggest
from runner.config.schema import Config
from runner.config.unused import WatchedOptions
from runner.models.describe import Layers, describe, named_tensors
from runner.transforms import all_transforms

# A built-in family applies these. A `model.provider` has to read them itself.
PART_KEYS = ("model.block", "model.attention", "model.mlp", "model.norm", "model.moe.experts")


def idle_keys(config: Config) -> Iterator[str]:
    """A message for each key that the model's layers ignore."""
    model = config.model
    if not config.purpose.optimizes:  # weights that were trained with them still load
        return
    if not (model.provider or model.options or config.optim.groups):
        return
    read: set[str] = set()

    class WatchedConfig(ModelConfig):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    options = WatchedOptions(model.options)
    watched = WatchedConfig.model_construct(None, **dict(model) | {"options": options})
    read.clear()
    layers = describe(config.model_copy(update={"model": watched}), transforms=all_transforms())
    values = keys.values(config)
    for key in PART_KEYS if model.provider else ():
        if values[key] and key.split(".")[1] not in read:
            yield (
                f"{keys.spell(key, values[key])} has no effect, as "
                f"model.provider={model.provider} builds the layers and doesn't read it; use it "
                "there, or leave one of the two out"
            )
    yield from _unread_options(values, options.unread)
    yield from _frozen_groups(config, layers)


def _unread_options(values: Mapping[str, Any], unread: set[str]) -> Iterator[str]:
    """A `forward`, a loss or a callback reads an option later, but names it in its source."""
    references = (found for named in keys.naming_code(values).values() for found in named)
    code = "\n".join(map(source_text, references)) if unread else ""
    for name in sorted(unread):
        if not re.search(rf"\b{re.escape(name)}\b", code):
            hint = suggest(name, re.findall(r"""["'](\w+)["']""", code))
            yield f"model.options.{name} has no effect, as none of your code reads it{hint}"


def _frozen_groups(config: Config, layers: Layers) -> Iterator[str]:
    parameters = {path: t for path, t in named_tensors(layers) if isinstance(t, nn.Parameter)}
    for group in config.optim.groups:
        found = [p for path, p in parameters.items() if fnmatch.fnmatchcase(path, group.match)]
        if found and not any(parameter.requires_grad for parameter in found):
            yield (
                f"optim.groups: {group.match} matches only frozen parameters, so it has no "
                "effect; leave it out"
            )
