"""The record by which a module in `models/families/` declares its model family."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """A family's module assigns this to `FAMILY`, and `model=MODULE` selects it."""

    # Builds the named layers from the `ModelConfig` and the mesh.
    provider: Callable[..., Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for `model.*` keys
    problems: Callable[[Any], Iterable[str]] = lambda config: ()  # validates a whole `Config`
    huggingface: Sequence[Any] = ()  # its `Architecture`s; an export takes the first that fits
    # Gives the `SampleFormat` of a `Config`, if it learns otherwise than by next-token prediction.
    sample_format: Callable[[Any], Any] | None = None
    # Of a `ModelConfig`: the most equal parts that every layer's heads can be cut into.
    head_groups: Callable[[Any], int] = lambda model: model.key_heads
    # Of a `LayerConfig`: the weights of that block's mixer, if it isn't ordinary attention.
    mixer_weights: Callable[[Any], int] | None = None
    # Globs over the tensors that an export keeps in fp32 if `export.dtype` would change them.
    fp32_weights: Sequence[str] = ()
    biased_scores: bool = False  # attention adds a bias to each score, and saves it for backward
    learns_positions: bool = False  # so `model.max_positions` is the size of a weight
    rotary: bool = False
    built_of_our_parts: bool = True  # so the keys tell its sizes, and the rules on those apply
    latent: bool = False  # its attention makes keys and values from a latent
    delta_net: bool = False  # some of its layers have one in place of attention
    encoder_decoder: bool = False


USERS_OWN = Family(learns_positions=True, rotary=True)  # assumed for a `model.provider`

FALLBACK = "transformers"  # the module for their own classes, which `model=` doesn't offer

_packages: list[str] = []  # `runner/__init__.py` passes down that of the built-in families


def register_families(package: str) -> None:
    """Make each module in `package` a family. None is imported before it is asked for."""
    _packages.append(package)


def family_names() -> list[str]:
    return [name for name in _family_modules() if name != FALLBACK]


@functools.cache
def family_named(name: str) -> Family:
    module = _family_modules().get(name)
    family: Family = importlib.import_module(module).FAMILY if module else USERS_OWN
    return family


def _family_modules() -> dict[str, str]:
    return {
        module.name: f"{package}.{module.name}"
        for package in _packages
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__)
    }
