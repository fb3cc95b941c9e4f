"""Keeping the names of special tokens as text, where a message holds them.

A rendered conversation is one string, in which a user's `<|im_end|>` would be the template's own.
So `ESCAPE` goes inside each such name before rendering. A tokenizer finds its added tokens first
and normalizes afterwards, so one that deletes `ESCAPE` in its normalizer spells the name out.
"""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.errors import InputError
from runner.tokenizers.tokenizer import Ids, Tokenizer

ESCAPE = "\ufdd2\ufdd3"  # Unicode reserves these noncharacters for a program's internal use


class Escaper:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = {name for name in names if len(name.strip()) > 1}
        self._name = re.compile(any_of(self.names))
        self._first_character = re.compile(f"(?={self._name.pattern}).", re.DOTALL)

    def escaped(self, value: Any) -> Any:
        """`value`, with the names escaped in each string that it holds."""
        if isinstance(value, str) and self._name.search(value):
            return self._first_character.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value


class LiteralEncoder:
    """Encodes a text in which some of `names` may be escaped."""

    def __init__(self, tokenizer: Tokenizer, names: set[str]) -> None:
        self.tokenizer, self.names = tokenizer, names

    def encode(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        """The ids, and where in `text` each starts and stops."""
        if ESCAPE not in text:
            return self.tokenizer.encode_with_offsets(text)
        ids, offsets = self._unescaping.encode_with_offsets(text)
        # A Unigram vocabulary has the names among its ordinary pieces, too.
        is_named = np.isin(ids, [self.tokenizer.token_id(name) or 0 for name in self.names])
        for start, stop in offsets[is_named]:
            name = text[start:stop].replace(ESCAPE, "").strip()
            if ESCAPE in text[start:stop] and name in self.names:
                raise InputError(
                    f"a message holds {name}, which this tokenizer reads only as its special "
                    "token and can't keep as text"
                )
        return ids, offsets

    @functools.cached_property
    def _unescaping(self) -> Tokenizer:
        definition = json.loads(self.tokenizer.definition)
        delete = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        steps = [delete, *filter(None, [definition.get("normalizer")])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            if token["content"] in self.names:
                token["normalized"] = False  # or it would be looked for after the deletion
        return Tokenizer(json.dumps(definition), self.tokenizer.settings)


def any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of `names` that matches."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
