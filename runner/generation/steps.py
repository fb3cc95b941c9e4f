"""What rank 0 asks of a data-parallel replica, and what it gets back."""

from collections.abc import Sequence
from typing import NamedTuple


class SamplingParams(NamedTuple):
    """How to pick one token."""

    temperature: float  # 0 takes the likeliest
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    banned: int | None = None


class Row(NamedTuple):
    """One sequence's part in a forward pass."""

    tokens: list[int]
    start: int = 0  # the position of the first of them; earlier ones are in the cache
    source: Sequence[int] = ()  # for an encoder, in the first pass alone
    source_length: int = 0
    known: tuple[int, ...] = ()  # the tokens that follow the first positions, to be scored
    draw: SamplingParams | None = None  # for the token that follows the last position
    alternatives: int = 0


class Step(NamedTuple):
    """One forward pass. Its rows sit in consecutive seats of the cache, the last that are taken."""

    rows: list[Row]
    first_slot: int
    moves: list[tuple[int, int]]  # (from, to): sequences that changed seats since the last step
    positions: int  # the most that any seated sequence will need


class Score(NamedTuple):
    """A token with its log-probability, and the likeliest tokens at its position with theirs."""

    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()
