"""Encoding the records that are tokenized in one piece, each to one or more documents.

conversation   a document, or several if the chat template rewrites earlier turns
preference     two: the prompt with the chosen completion, and with the rejected one
prompt         two: its ids, and the record's JSON with a byte for each id, for the reward
"""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.preference_records import PreferenceFields, TextPair
from runner.data.preprocessing.prompt_records import PromptFields
from runner.errors import InputError
from runner.tokenizers.chat_encoder import ChatEncoder, ChatOptions
from runner.tokenizers.messages import Conversation
from runner.tokenizers.tokenizer import Ids, Tokenizer

Document = tuple[Ids, NDArray[np.bool_]]  # its ids, and whether each is learned


class EncodedRecord(NamedTuple):
    documents: list[Document]
    is_chat: bool  # whether the chat template rendered it
    extra_records: int = 0  # as in `Meta`


class RecordEncoder:
    def __init__(
        self, fields: Fields, tokenizer: Tokenizer, begin_token: int | None, chat: ChatOptions
    ) -> None:
        self.fields, self.tokenizer, self.chat_options = fields, tokenizer, chat
        self.begin = [] if begin_token is None else [begin_token]
        self.has_template = tokenizer.has_chat_template

    @functools.cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.chat_options)

    def encode(self, text: str) -> EncodedRecord:
        """`text` is the JSON of a `Conversation`, or of a record of preferences or prompts."""
        if isinstance(self.fields, PreferenceFields):
            return self._preference(self.fields.pair_of(json.loads(text), self.has_template))
        if isinstance(self.fields, PromptFields):
            return self._prompt(self.fields.prompt_of(json.loads(text), self.has_template), text)
        documents = self.chat.encode(Conversation(*json.loads(text)))
        return EncodedRecord(documents, is_chat=True, extra_records=len(documents) - 1)

    def _preference(self, pair: TextPair | list[Conversation]) -> EncodedRecord:
        if isinstance(pair, TextPair):
            return EncodedRecord(self._text_pair(pair), is_chat=False)
        documents = [document for side in pair for document in self.chat.encode(side)]
        if len(documents) > len(pair):
            raise InputError(
                "the chat template rewrites earlier turns, so a completion of several turns has "
                "no one likelihood; end the pair with the first turn in which it differs"
            )
        return EncodedRecord(documents, is_chat=True)

    def _text_pair(self, pair: TextPair) -> list[Document]:
        """Both are learned from the first token that either doesn't share with the prompt."""
        texts = [pair.prompt, *(pair.prompt + completion for completion in pair.completions)]
        prompt, *sides = map(self._begun, self.tokenizer.encode_batch(texts))
        start = min(_shared_length(prompt, side) for side in sides)
        if not start:  # no position would predict the first token
            sides, start = [[self.tokenizer.begin, *side] for side in sides], 1
        end = [self.tokenizer.eod]
        ended = (side if side[start:][-1:] == end else side + end for side in sides)
        return [(np.array(ids), np.arange(len(ids)) >= start) for ids in ended]

    def _prompt(self, prompt: str | Conversation, record: str) -> EncodedRecord:
        if isinstance(prompt, str):
            ids = self._begun(*self.tokenizer.encode_batch([prompt])) or [self.tokenizer.begin]
        else:
            ids = self.chat.template.prompt(self.chat.without_dropped_parts(prompt))
        stored = np.frombuffer(record.encode(), np.uint8)
        documents = [
            (np.array(ids), np.zeros(len(ids), bool)),
            (stored, np.ones(len(stored), bool)),
        ]
        return EncodedRecord(documents, is_chat=not isinstance(prompt, str))

    def _begun(self, ids: Ids) -> list[int]:
        listed: list[int] = ids.tolist()
        return listed if listed[: len(self.begin)] == self.begin else self.begin + listed


def stored_record(ids: Ids) -> Mapping[str, Any]:
    """The record that a prompt's second document holds."""
    record: dict[str, Any] = json.loads(ids.astype(np.uint8).tobytes())
    return record


def _shared_length(one: list[int], other: list[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
