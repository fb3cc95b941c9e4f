"""Records that hold a prompt and two completions, of which one was preferred, as DPO reads them.

    {"prompt": "2+2=", "chosen": "4", "rejected": "5"}           text, as it stands
    {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]}   by the chat template
    {"chosen": [USER, REPLY], "rejected": [USER, OTHER]}         the prompt is what both begin with

The prompt is read as in `prompt_records.py`. The forms mix, as in public sets: if any of the
three is a conversation, a text stands for one turn.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from runner.data.preprocessing.fields import (
    RecordKind,
    completed_conversation,
    listed_fields,
    messages_in,
)
from runner.data.preprocessing.prompt_records import PromptFields
from runner.errors import InputError
from runner.tokenizers.messages import Conversation, Message, is_learned, shown

SIDES = ("chosen", "rejected")


class TextPair(NamedTuple):
    prompt: str
    completions: list[str]  # in the order of `SIDES`


class PreferenceFields(PromptFields):
    @property
    def known(self) -> list[str]:
        return [*SIDES, *super().known]

    def among(self, names: Iterable[str]) -> list[str]:
        return list(SIDES) if set(SIDES) <= set(names) else []

    def kind_of(self, record: Mapping[str, Any], has_template: bool = True) -> RecordKind:
        return RecordKind("whole", [*super().kind_of(record, has_template).names, *SIDES])

    def missing(self, place: str, names: Iterable[str]) -> InputError:
        return InputError(f"{place}: {_no_pair(names)}")

    def pair_of(
        self, record: Mapping[str, Any], has_template: bool
    ) -> TextPair | list[Conversation]:
        if not self.among(record):
            raise InputError(_no_pair(record))
        sides = [_text_or_messages(record, side) for side in SIDES]
        texts = [side for side in sides if isinstance(side, str)]
        has_prompt = len(self.kind_of(record, has_template).names) > len(SIDES)
        prompt = self.text_or_turns(record, has_template) if has_prompt else ""
        if isinstance(prompt, str) and len(texts) == len(sides):
            return TextPair(prompt, texts) if prompt else self._beginning_alike(texts, record)
        conversations = [_joined(prompt, _turns(side, "assistant")) for side in sides]
        return [completed_conversation(each, record) for each in _learning_the_rest(conversations)]

    def _beginning_alike(self, texts: list[str], record: Mapping[str, Any]) -> TextPair:
        """Two replies may begin alike by chance, and their prompt be in a field that isn't read."""
        prompt = os.path.commonprefix(texts)  # noqa: RUF071
        others = {name: value for name, value in record.items() if name not in SIDES}
        longer = [
            n for n, v in others.items() if isinstance(v, str | list) and len(str(v)) > len(prompt)
        ]
        if longer or not (prompt or self.prompt in record):
            raise InputError(
                f'there is no "{self.prompt}", and "chosen" and "rejected" share only '
                f"{shown(prompt)} (its fields: {listed_fields(record)}); set data.prompt_field"
                + (f", perhaps to {longer[0]}" if longer else ", or fix the file")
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


def _joined(prompt: str | list[Message], side: list[Message]) -> list[Message]:
    """The whole conversation. `side` may repeat the prompt, or its last turns."""
    turns = _turns(prompt, "user")
    if side[0]["role"] == "assistant":
        if not turns:
            raise InputError('there is no prompt, and "chosen" and "rejected" hold only replies')
        return turns + side
    if len(turns) < 2:  # public sets repeat a turn as the prompt, and not always to the letter
        return side
    if any(side[start : start + len(turns)] == turns for start in range(len(side))):
        return side
    for start in range(len(turns)):
        if side[: len(turns) - start] == turns[start:]:
            return turns[:start] + side
    raise InputError('"chosen" and "rejected" have a prompt of their own, unlike the record\'s')


def _learning_the_rest(sides: list[list[Message]]) -> list[list[Message]]:
    """The turns that both conversations begin with are not learned."""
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
