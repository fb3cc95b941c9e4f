"""Records that hold a prompt and two completions, of which one was preferred, as DPO reads them.

    {"prompt": "2+2=", "chosen": "4", "rejected": "5"}           text, as it stands
    {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]}   by the chat template
    {"chosen": [USER, REPLY], "rejected": [USER, OTHER]}         the prompt is what both begin with

The forms mix, as they do in public sets. If any of the three is a list of messages, or the record
has a `system` field, a text stands for one turn. A list that has the prompt doesn't repeat it.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runner.data.preprocessing.fields import (
    BESIDE_A_CONVERSATION,
    BLANKS,
    Fields,
    RecordKind,
    completed_conversation,
    listed_fields,
    messages_in,
)
from runner.errors import InputError
from runner.tokenizers.messages import Conversation, Message, is_learned, shown

SIDES = ("chosen", "rejected")


class TextPair(NamedTuple):
    prompt: str
    completions: list[str]  # in the order of `SIDES`


class PreferenceFields(Fields):
    @property
    def known(self) -> list[str]:
        return [*SIDES, *BESIDE_A_CONVERSATION, *self.prompts]

    @property
    def prompts(self) -> list[str]:
        """The fields that may hold the prompt. The first that is filled does."""
        if self.prompt != Fields().prompt:
            return [self.prompt]
        chats = [] if self.messages is None else [self.messages, "conversations"]
        return [self.prompt, *chats, "question", "instruction", "input"]

    def among(self, names: Iterable[str]) -> list[str]:
        return list(SIDES) if set(SIDES) <= set(names) else []

    def columns(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self.known] if self.among(names) else []

    def kind_of(self, record: Mapping[str, Any], has_template: bool = True) -> RecordKind:
        filled = [name for name in self.prompts if record.get(name) not in BLANKS]
        return RecordKind("whole", [*filled[:1], *SIDES])

    def missing(self, place: str, names: Iterable[str]) -> InputError:
        return InputError(f"{place}: {_no_pair(names)}")

    def pair_of(
        self, record: Mapping[str, Any], has_template: bool
    ) -> TextPair | list[Conversation]:
        if not self.among(record):
            raise InputError(_no_pair(record))
        *name, _, _ = self.kind_of(record).names
        prompt = _text_or_messages(record, name[0]) if name else ""
        if name == ["instruction"] and record.get("input") not in BLANKS:  # Alpaca's form
            prompt = f"{prompt}\n\n{record['input']}"
        sides = [_text_or_messages(record, side) for side in SIDES]
        texts = [side for side in sides if isinstance(side, str)]
        is_asked = has_template and ("system" in record or name not in ([], [self.prompt]))
        if isinstance(prompt, str) and len(texts) == len(sides) and not (is_asked and prompt):
            system = record.get("system") if prompt else None
            return self._text_pair(f"{system}\n\n{prompt}" if system else prompt, texts, record)
        turns = _with_prompt(_turns(prompt, "user"), [_turns(side, "assistant") for side in sides])
        return [completed_conversation(messages, record) for messages in turns]

    def _text_pair(self, prompt: str, texts: list[str], record: Mapping[str, Any]) -> TextPair:
        if prompt or self.prompt in record:
            return TextPair(prompt, texts)
        if not (prompt := os.path.commonprefix(texts)):  # noqa: RUF071
            raise InputError(
                f'there is no "{self.prompt}" (its fields: {listed_fields(record)}), and "chosen" '
                'and "rejected" don\'t begin alike; set data.prompt_field, or fix the file'
            )
        return TextPair(prompt, [text.removeprefix(prompt) for text in texts])


def _text_or_messages(record: Mapping[str, Any], name: str) -> str | list[Message]:
    if (messages := messages_in(record, name)) is not None:
        return messages
    if not isinstance(text := record[name], str):
        raise InputError(f'"{name}" is {shown(text)}, not a string or a list of messages')
    return text


def _turns(value: str | list[Message], role: str) -> list[Message]:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": value}] if value or role == "assistant" else []


def _with_prompt(prompt: list[Message], sides: list[list[Message]]) -> list[list[Message]]:
    """Both whole conversations. The turns that they share are not learned."""
    if all(side[0]["role"] == "assistant" for side in sides):
        if not prompt:
            raise InputError('there is no prompt, and "chosen" and "rejected" hold only replies')
        sides = [prompt + side for side in sides]
    shared = 0
    while shared < min(map(len, sides)) - 1 and sides[0][shared] == sides[1][shared]:
        shared += 1
    if not any(message["role"] != "assistant" for message in sides[0][:shared]):
        raise InputError('"chosen" and "rejected" must begin with the same prompt, or both lack it')
    for name, side in zip(SIDES, sides, strict=True):
        if not any(map(is_learned, side[shared:])):
            raise InputError(f'"{name}" has no reply of the assistant')
    return [[message | {"weight": 0} for message in s[:shared]] + s[shared:] for s in sides]


def _no_pair(names: Iterable[str]) -> str:
    return (
        'objective=dpo needs the fields "chosen" and "rejected", and this has '
        f"{listed_fields(names)}"
    )
