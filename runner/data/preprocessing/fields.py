"""The kinds of record, and which fields of a record hold its text or its conversation."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from runner.errors import InputError
from runner.tokenizers.messages import (
    Conversation,
    Message,
    checked_kwargs,
    checked_messages,
    checked_tools,
    is_message,
    shown,
)

BLANKS = (None, "")  # a table gives every row every column, and fills the unused cells with these
BESIDE_A_CONVERSATION = ("system", "tools", "functions", "chat_template_kwargs", "input", "history")
MAY_BE_MESSAGES = re.compile(r"""\s*\[?\s*\{.*["'](role|from)["']\s*:""", re.DOTALL)


class RecordKind(NamedTuple):
    holds: Literal["text", "completion", "messages", "instruction", "whole"]
    names: list[str]  # the fields that such a record has

    @property
    def is_plain(self) -> bool:
        return self.holds in ("text", "completion")


@functools.cache
def _kinds(fields: "Fields") -> list[RecordKind]:
    """The kinds of record that are read under these `data.*_field` keys."""
    chats = fields.messages is not None
    table = [  # each kind, and whether it is read
        (RecordKind("text", [fields.text]), True),
        (RecordKind("completion", [fields.prompt, fields.completion]), fields.text == "text"),
        (RecordKind("messages", [str(fields.messages)]), chats),
        (RecordKind("messages", ["conversations"]), chats),  # ShareGPT
        (RecordKind("instruction", ["instruction", "output"]), chats and not fields.names_plain),
    ]
    return [kind for kind, is_read in table if is_read]


class Fields(NamedTuple):
    """The names under which records hold their text."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"
    messages: str | None = "messages"

    @property
    def known(self) -> list[str]:
        """Every name that may be read. Those that the user has chosen come last."""
        usual = (name for kind in _kinds(self) for name in kind.names)
        return [*usual, *BESIDE_A_CONVERSATION, *self.changed.values()]

    @property
    def changed(self) -> dict[str, str]:
        """The names that the user has chosen, by their config keys."""
        names = zip(self._fields, self, Fields(), strict=True)
        return {
            f"data.{key}_field": name for key, name, usual in names if name not in (usual, None)
        }

    @property
    def names_plain(self) -> bool:
        """Whether the user has named the field of the text, the prompt or the completion."""
        return self[:3] != Fields()[:3]

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of a table's columns that may hold its text or its conversation."""
        return list(dict.fromkeys(name for kind in self._fitting({*names}) for name in kind.names))

    def columns(self, names: Sequence[str]) -> list[str]:
        """Those of a table's columns that may be read."""
        found = self.among(names)
        optional = () if all(k.is_plain for k in self._fitting(names)) else BESIDE_A_CONVERSATION
        return found + [name for name in optional if name in names and name not in found]

    def kind_of(self, record: Mapping[str, Any], has_template: bool = True) -> RecordKind:
        """A conversation, a prompt and a completion, or else the text: the first that is filled.

        Beside a conversation, the text is read if the user has named its field, or if there is no
        chat template.
        """
        kinds = self._fitting(record)
        plain, chats = [k for k in kinds if k.is_plain], [k for k in kinds if not k.is_plain]
        if len(plain) == 2 and (record[self.completion] not in BLANKS or not record[self.text]):
            del plain[0]
        filled = [kind for kind in chats if record[kind.names[0]] not in BLANKS]
        if filled and plain and record[plain[0].names[-1]] not in BLANKS:
            is_usable = filled[0].holds == "instruction" or _is_list(record[filled[0].names[0]])
            return filled[0] if is_usable and has_template and not self.names_plain else plain[0]
        return (filled or plain or chats or _kinds(self))[0]

    def missing(self, place: str, names: Iterable[str]) -> InputError:
        found = listed_fields(names := list(names))
        if "chosen" in names and "rejected" in names:
            return InputError(f"{place}: it holds a preference, which needs objective=dpo")
        return InputError(
            f'{place}: there is no field "{self.text}" (its fields: {found}). Set '
            "data.text_field, or data.prompt_field and data.completion_field, or "
            "data.messages_field, or fix the file"
        )

    def _fitting(self, names: Collection[str]) -> list[RecordKind]:
        return [kind for kind in _kinds(self) if all(name in names for name in kind.names)]


def conversation_of(record: Mapping[str, Any], kind: RecordKind) -> Conversation | None:
    """None for plain text. A prompt and a completion are a conversation if both are lists."""
    if kind.holds == "text":
        return None
    if kind.holds == "completion" and not all(isinstance(record[n], list) for n in kind.names):
        return None
    if kind.holds == "instruction":
        messages = _instruction(record)
    else:
        *prompts, messages = (checked_messages(_structured(record, name)) for name in kind.names)
        messages = [message | {"weight": 0} for prompt in prompts for message in prompt] + messages
    return completed_conversation(messages, record)


def completed_conversation(messages: list[Message], record: Mapping[str, Any]) -> Conversation:
    """`messages`, with the system text, the tools and the template's variables beside them."""
    if record.get("system") not in BLANKS:
        messages = _with_system(messages, _string(record, "system"))
    tools = checked_tools(_structured(record, "tools")) or []
    functions = checked_tools(_structured(record, "functions")) or []  # OpenAI's older form
    tools += [{"type": "function", "function": function} for function in functions]
    variables = checked_kwargs(_structured(record, "chat_template_kwargs"))
    return Conversation(messages, tools or None, variables)


def messages_in(record: Mapping[str, Any], name: str) -> list[Message] | None:
    """The messages of a field that may also hold text. A table's cell holds them as text."""
    value = record[name]
    is_cell = isinstance(value, str) and MAY_BE_MESSAGES.match(value)
    if not isinstance(value := parsed_cell(value) if is_cell else value, list | dict):
        return None
    messages = value if isinstance(value, list) else [value]
    return None if is_cell and not all(map(is_message, messages)) else checked_messages(messages)


def listed_fields(names: Iterable[str]) -> str:
    """For an error message."""
    return ", ".join(json.dumps(name[:40]) for name in list(names)[:12]) or "none"


def parsed_cell(cell: str) -> object:
    """A table's cell holds a list as JSON or, from pandas, as Python. Other text stays as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(cell.strip())
    return cell


def _is_list(value: object) -> bool:
    """A table's cell holds a list as text."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _with_system(messages: list[Message], system: str) -> list[Message]:
    """The `system` text beside the messages goes first, unless their own system turn holds it."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if system.strip() not in messages[0]["content"]:
        raise InputError('"system" differs from the system message; keep one of them')
    return messages


def _instruction(record: Mapping[str, Any]) -> list[Message]:
    answer = {"role": "assistant", "content": _string(record, "output")}
    return checked_messages([*instruction_turns(record), answer])


def instruction_turns(record: Mapping[str, Any]) -> list[Message]:
    """Alpaca's form, up to the user's turn: the instruction and the input, a blank line apart."""
    asked = [_string(record, n) for n in ("instruction", "input") if record.get(n) not in BLANKS]
    history = _structured(record, "history") or []
    if not asked:
        raise InputError('"instruction" is empty')
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise InputError(f'"history" is {shown(history)}, not a list of [instruction, output]')
    return [
        {"role": role, "content": content}
        for pair in (*history, ["\n\n".join(asked)])
        for role, content in zip(("user", "assistant"), pair, strict=False)
    ]


def _string(record: Mapping[str, Any], name: str) -> str:
    if not isinstance(text := record[name], str):
        raise InputError(f'"{name}" is {shown(text)}, not a string')
    return text


def _structured(record: Mapping[str, Any], name: str) -> object:
    if not isinstance(value := record.get(name), str) or not value.strip():
        return value
    if (parsed := parsed_cell(value)) is value:
        raise InputError(f'"{name}" is the text {shown(value)}, not a list in JSON')
    return parsed
