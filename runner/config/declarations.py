"""What the schema declares about each key: its description, scope, traits and conditions."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_origin

from runner.config.section import COMMAND, Needs, Scope, Section, Trait


@dataclass(frozen=True)
class Declaration:
    name: str  # dotted
    default: Any
    description: str
    scope: Scope
    traits: frozenset[Trait]
    needs: tuple[Needs, ...]  # its own, then those of the sections around it
    is_open: bool  # a dict with user-chosen keys, which is treated as one value

    def covers(self, name: str) -> bool:
        return name == self.name or name.startswith(f"{self.name}.")


@functools.cache
def declarations(
    section: type[Section], prefix: str = "", scope: Scope = COMMAND
) -> tuple[Declaration, ...]:
    """Those of all keys in `section`, at any depth. `scope` is the section's own."""
    return tuple(_walk(section, prefix, (), scope))


def _walk(
    section: type[Section], prefix: str, outer_needs: tuple[Needs, ...], outer_scope: Scope
) -> Iterator[Declaration]:
    for name, field in section.model_fields.items():
        needs = (*(fact for fact in field.metadata if isinstance(fact, Needs)), *outer_needs)
        scope = next((fact for fact in field.metadata if isinstance(fact, Scope)), outer_scope)
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.", needs, scope)
        else:
            traits = frozenset(fact for fact in field.metadata if isinstance(fact, Trait))
            is_open = get_origin(field.annotation) is dict
            description = field.description or ""
            yield Declaration(
                prefix + name, field.default, description, scope, traits, needs, is_open
            )


def keys_with(trait: Trait, section: type[Section], prefix: str = "") -> list[str]:
    return [key.name for key in declarations(section, prefix) if trait in key.traits]
