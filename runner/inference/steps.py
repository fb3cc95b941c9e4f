"""The messages between the engine on rank 0 and each replica, and how a prompt becomes them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.data.sample import Sample
from runner.tokenizers.tokenizer import Tokenizer, leading_ids


class SamplingParams(NamedTuple):
    """How to sample one token."""

    temperature: float  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    banned: tuple[int, ...] = ()
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalized: tuple[int, ...] = ()  # the sequence's distinct tokens, if there is a penalty


class Row(NamedTuple):
    """One sequence's part in a forward pass."""

    tokens: list[int]
    start: int = 0  # the position of the first of them; earlier ones are in the cache
    source: Sequence[int] = ()  # what the model reads whole beside them, in the prefill only
    source_length: int = 0  # in every step
    known: tuple[int, ...] = ()  # prompt tokens whose log-probabilities are wanted
    draw: SamplingParams | None = None  # how to sample the next token, if one is wanted
    alternatives: int = 0  # how many of the likeliest tokens to list at each position


class Step(NamedTuple):
    """One prefill or decode pass. Its rows have the last occupied slots of the cache."""

    rows: list[Row]
    first_slot: int
    moves: list[tuple[int, int]]  # (from, to): sequences that changed slots since the last step
    positions: int  # how many each slot must hold
    # If some rows share their prefill: each row's index among those that the model reads.
    shared: Sequence[int] = ()

    @property
    def read_rows(self) -> list[Row]:
        """What the model reads: one of each set of rows that share their prefill."""
        if not self.shared:
            return self.rows
        return list(dict(zip(self.shared, self.rows, strict=True)).values())


class Score(NamedTuple):
    """A token with its log-probability, and the likeliest tokens at its position with theirs."""

    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()


class PromptFormat:
    """How a decoder-only model is prompted. Another kind of model needs only a subclass."""

    # If so, a prompt can be scored and shown before its completion, and the model can chat.
    continues_prompt = True

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.added: dict[int, str] = {}  # the names of the model's tokens after the tokenizer's

    def with_special_tokens(self, ids: list[int], begin: bool) -> list[int]:
        """A text's ids as a prompt. `begin` asks for a begin token even if the model has none."""
        first = self._leading_ids
        if not first and (begin or not ids):
            first = [self.tokenizer.begin]
        return ids if ids[: len(first)] == first else first + ids

    def first_tokens(self, prompt: list[int]) -> list[int]:
        """What the generated tokens follow."""
        return prompt

    def row(self, prompt: list[int], row: Row) -> Row:
        """`row`, with whatever else the model needs of its `prompt`."""
        return row

    def fields(self, rows: Sequence[Row]) -> Sample:
        """The arrays of a step's `Batch`, besides its positions and mask."""
        return {"tokens": padded([row.tokens for row in rows])}

    @functools.cached_property
    def _leading_ids(self) -> list[int]:
        return leading_ids(self.tokenizer)


def padded(rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """[rows, the longest], with zeros on the right."""
    width = max(map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], np.int64)
