"""The record by which a module in `models/families/` declares its model family."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.plugins import import_plugin, plugin_names

PACKAGE = "runner.models.families"


@dataclass(frozen=True)
class Family:
    """A family's module assigns this to `FAMILY`, and `model=MODULE` selects it."""

    # Builds the named layers from the `ModelConfig` and the mesh.
    provider: Callable[..., Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for `model.*` keys
    problems: Callable[[Any], Iterable[str]] = lambda config: ()  # validates a whole `Config`
    huggingface: Sequence[Any] = ()  # its `Architecture`s; an export takes the first that fits
    learns_positions: bool = False  # so `model.max_positions` is the size of a weight
    rotary: bool = False
    encoder_decoder: bool = False


USERS_OWN = Family(learns_positions=True, rotary=True)  # assumed for a `model.provider`


def family_names() -> list[str]:
    return plugin_names(PACKAGE)


@functools.cache
def family_named(name: str) -> Family:
    family: Family = import_plugin(PACKAGE, name).FAMILY if name in family_names() else USERS_OWN
    return family
