"""What the schema declares about each key: its description, scope, traits and conditions."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, get_origin

from runner.config.section import COMMAND, Needs, Scope, Section, Trait

F = TypeVar("F")


@dataclass(frozen=True)
class Declaration:
    name: str  # dotted
    default: Any
    description: str
    facts: tuple[object, ...]  # those given to its `key(...)`, then those of the sections around it
    is_open: bool  # a dict with user-chosen keys, which is treated as one value

    def facts_of(self, kind: type[F]) -> list[F]:
        return [fact for fact in self.facts if isinstance(fact, kind)]

    @functools.cached_property
    def scope(self) -> Scope:
        return self.facts_of(Scope)[0]

    @functools.cached_property
    def traits(self) -> frozenset[Trait]:
        return frozenset(self.facts_of(Trait))

    @functools.cached_property
    def needs(self) -> list[Needs]:
        return self.facts_of(Needs)

    def covers(self, name: str) -> bool:
        return name == self.name or name.startswith(f"{self.name}.")


@functools.cache
def declarations(
    section: type[Section], prefix: str = "", scope: Scope = COMMAND
) -> tuple[Declaration, ...]:
    """Those of all keys in `section`, at any depth. `scope` is the section's own."""
    return tuple(_walk(section, prefix, (scope,)))


def keys_with(trait: Trait, section: type[Section], prefix: str = "") -> list[str]:
    return [key.name for key in declarations(section, prefix) if trait in key.traits]


def _walk(section: type[Section], prefix: str, outer: tuple[object, ...]) -> Iterator[Declaration]:
    for name, field in section.model_fields.items():
        facts = (*field.metadata, *outer)
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.", facts)
        else:
            is_open = get_origin(field.annotation) is dict
            yield Declaration(prefix + name, field.default, field.description or "", facts, is_open)
