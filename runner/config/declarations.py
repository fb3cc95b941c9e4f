"""What the schema declares about each key: its description, traits and conditions."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_origin

from runner.config.section import Legacy, Needs, Section, Trait


@dataclass(frozen=True)
class Declaration:
    name: str  # dotted
    default: Any
    description: str
    traits: frozenset[Trait]
    needs: tuple[Needs, ...]  # its own, then those of the sections around it
    legacy: Legacy | None
    is_open: bool  # a dict with user-chosen keys, which is treated as one value

    def covers(self, name: str) -> bool:
        return name == self.name or name.startswith(f"{self.name}.")


@functools.cache
def declarations(section: type[Section], prefix: str = "") -> tuple[Declaration, ...]:
    """Those of all keys in `section`, at any depth."""
    return tuple(_walk(section, prefix, ()))


def _walk(section: type[Section], prefix: str, outer: tuple[Needs, ...]) -> Iterator[Declaration]:
    for name, field in section.model_fields.items():
        needs = (*(fact for fact in field.metadata if isinstance(fact, Needs)), *outer)
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.", needs)
        else:
            traits = frozenset(fact for fact in field.metadata if isinstance(fact, Trait))
            is_open = get_origin(field.annotation) is dict
            legacy = next((fact for fact in field.metadata if isinstance(fact, Legacy)), None)
            description = field.description or ""
            yield Declaration(
                prefix + name, field.default, description, traits, needs, legacy, is_open
            )


def keys_with(trait: Trait, section: type[Section], prefix: str = "") -> list[str]:
    return [key.name for key in declarations(section, prefix) if trait in key.traits]
