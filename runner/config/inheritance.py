"""What a key can declare about its stored value, where its scope's rule doesn't fit.

`resolve/layering.py` has the rule for each scope, and applies these. For example, a key that
a resume must not change, but only while `train.x` is set in the checkpoint:

    key(0, "...", Inherits((MATCH, INHERIT, FREE, FREE, FREE), lambda c: c.saved.get("train.x")))
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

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
