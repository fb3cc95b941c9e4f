"""What the schema is made of: sections, keys, and what a key declares about itself.

    class ProfileConfig(Section):
        wait: Index = key(1, "Steps to skip first", LAUNCH, Needs("profile.enabled=true", ...))

After its default and its description come a key's facts, to which the sections around it add
theirs. `declarations(Config)` lists every key with its facts.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class Section(BaseModel):
    """A frozen group of keys that refuses keys it doesn't know."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        ser_json_inf_nan="strings",
        defer_build=True,
    )


@dataclass(frozen=True)
class Needs:
    """A condition without which a key, or each key of a section, has no effect."""

    text: str  # completes "it needs ..."
    is_met: Callable[[Any], object]  # given the whole config
    of_machine: bool = False  # one config may meet it on one machine, and not on the next


class Trait(Enum):
    """What other parts of Lockstep must know about a key."""

    LITERAL = auto()  # the command line takes its value as text, even if Hydra can't parse it
    PROMPT = auto()  # the same, even where it reads as a list or a sweep
    CODE = auto()  # it may name a user's code, as file.py:name or module:name
    SHELL = auto()  # its value becomes part of a command or a batch script
    FILLED_IN = auto()  # a job replaces its null or auto when it starts, and saves the value


class Scope(Enum):
    """What a key describes, and so when a saved value applies (`resolve/layering.py`).

    A key has its section's scope, unless it declares another.
    """

    ARCHITECTURE = auto()  # what stored weights mean
    SOURCE = auto()  # where a run's first weights come from
    CORPUS = auto()  # which data is read, and in what order
    FRAMING = auto()  # how any text becomes samples or prompts
    TRAINING = auto()  # what is done with the samples, and what is measured on the way
    LAYOUT = auto()  # how the work is spread over ranks, which doesn't change the run
    LAUNCH = auto()  # where a run starts, saves and reports
    COMMAND = auto()  # one command's business, which is never inherited


# What a key can declare about its stored value, where its scope's rule doesn't fit. For example, a
# key that a resume must not change, but only while `train.x` is set in the checkpoint:
#     key(0, "...", Inherits((MATCH, INHERIT, FREE, FREE, FREE), lambda c: c.saved.get("train.x")))

Values = Mapping[str, Any]  # by dotted key, as JSON holds them


class Use(Enum):
    """What a command does with stored weights."""

    RESUME = auto()  # trains on in the run's own folder
    BRANCH = auto()  # takes the whole training state elsewhere, or replays the run's steps
    FINE_TUNE = auto()  # starts a new run from the weights
    EVALUATE = auto()  # scores, generates, serves or exports
    IMPORT = auto()  # any of the last two with a published model, which states only what it needs


class Rule(Enum):
    MATCH = auto()  # the stored value applies, and a command that sets another is refused
    INHERIT = auto()  # the stored value applies, unless the command or a preset sets the key
    FREE = auto()  # the stored value is ignored


MATCH, INHERIT, FREE = Rule
Row = tuple[Rule, Rule, Rule, Rule, Rule]  # one for each `Use`, in that order


class AskedAndSaved(Protocol):
    """A command beside one stored config."""

    config: Any  # the command's `Config`
    asked: Values  # the same, by dotted key
    saved: Values

    def is_given(self, name: str) -> bool:
        """Whether the command or a preset asks for a value of this key."""

    def was_typed(self, name: str) -> bool:
        """Whether the command itself does."""

    def is_changed(self, name: str) -> bool:
        """Whether it asks for another value than the stored one."""


@dataclass(frozen=True)
class Inherits:
    """A row in place of the scope's. Of a key's rows, the first whose `when` holds applies."""

    row: Row | Rule  # or one rule for every use
    when: Callable[[AskedAndSaved], object] = lambda both: True
    # The refusal under MATCH, with the fields {asked}, {stored}, {saved} and {fix}.
    conflict: str | None = None


@dataclass(frozen=True)
class Automatic:
    """A value that leaves the key to Lockstep, and so doesn't beat a stored one."""

    value: object
    when: Callable[[AskedAndSaved], object] = lambda both: True


@dataclass(frozen=True)
class Implies:
    """Further changes that follow from a stored config. It also gets the values after layering."""

    changes: Callable[[AskedAndSaved, Values], Values]


DERIVED = Automatic(None)  # for a size that follows from others; elsewhere null means "off"
UNLESS_FINE_TUNING = (INHERIT, INHERIT, FREE, INHERIT, INHERIT)

Fact = Needs | Trait | Scope | Inherits | Automatic | Implies


def key(default: Any, description: str, *facts: Fact) -> Any:
    """Declare a key or a section. `--help` and docs/keys.md show the description."""
    field = Field(default, description=description)
    field.metadata += facts
    return field


def _has_home(path: str) -> str:
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError(
            f"there is no such home folder; write ./{path} if ~ is in its name"
        ) from None
    return path


PathText = Annotated[str, AfterValidator(_has_home)]  # a path, or a name that may be one
Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

LITERAL, PROMPT, CODE, SHELL, FILLED_IN = Trait
ARCHITECTURE, SOURCE, CORPUS, FRAMING, TRAINING, LAYOUT, LAUNCH, COMMAND = Scope
DEFINING = (ARCHITECTURE, CORPUS, FRAMING, TRAINING)  # the scopes that say what a run is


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


@functools.cache
def declarations(
    section: type[Section], prefix: str = "", scope: Scope = COMMAND
) -> tuple[Declaration, ...]:
    """Those of all keys in `section`, at any depth. `scope` is the section's own."""
    return tuple(_walk(section, prefix, (scope,)))


def keys_with(trait: Trait, section: type[Section]) -> list[str]:
    return [key.name for key in declarations(section) if trait in key.traits]


def _walk(section: type[Section], prefix: str, outer: tuple[object, ...]) -> Iterator[Declaration]:
    for name, field in section.model_fields.items():
        facts = (*field.metadata, *outer)
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.", facts)
        else:
            is_open = get_origin(field.annotation) is dict
            yield Declaration(prefix + name, field.default, field.description or "", facts, is_open)
