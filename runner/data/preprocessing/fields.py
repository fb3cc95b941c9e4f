"""From a record in the `messages`, ShareGPT or Alpaca form to its conversation.

Which fields of a record hold its text or its conversation.
"""

import ast
import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from runner.errors import InputError
from runner.tokenizers.messages import (
    Conversation,
    Message,
    checked_kwargs,
    checked_messages,
    checked_tools,
    shown,
)

BLANKS = (None, "")  # a table gives every row every column, and fills the unused cells with these
SHAREGPT, ALPACA = ["conversations"], ["instruction", "output"]
BESIDE_A_CONVERSATION = ("system", "tools", "functions", "chat_template_kwargs", "input", "history")


class Fields(NamedTuple):
    """The names under which records hold their text."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"
    messages: str | None = "messages"

    @property
    def known(self) -> list[str]:
        """Every name that may be read."""
        forms = (name for form in self._conversation_forms for name in form)
        return [self.text, self.prompt, self.completion, *forms, *BESIDE_A_CONVERSATION]

    @property
    def changed(self) -> dict[str, str]:
        """The names that the user has chosen, by their config keys."""
        names = zip(self._fields, self, Fields(), strict=True)
        return {
            f"data.{key}_field": name for key, name, usual in names if name not in (usual, None)
        }

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of a table's columns that may hold its text or its conversation."""
        present = set(names)
        forms = (form for form in self._conversation_forms if present.issuperset(form))
        return list(dict.fromkeys(name for form in (self._plain(present), *forms) for name in form))

    def columns(self, names: Sequence[str]) -> list[str]:
        """Those of a table's columns that may be read."""
        found = self.among(names)
        optional = BESIDE_A_CONVERSATION if found != self._plain(set(names)) else ()
        return found + [name for name in optional if name in names and name not in found]

    def chosen(self, record: Mapping[str, Any], has_template: bool = True) -> list[str]:
        """The fields to read: a conversation's, a prompt and a completion, or else the text.

        Beside a conversation, the text is read if the user has named its field, or if there is no
        chat template.
        """
        plain = self._plain(set(record))
        if len(plain) == 3:
            plain = plain[:1] if record[self.completion] in BLANKS and record[self.text] else plain
        plain = plain[-2:]
        forms = [form for form in self._conversation_forms if record.keys() >= set(form)]
        filled = [form for form in forms if record[form[0]] not in BLANKS]
        is_usable = filled and (filled[0] == ALPACA or _is_list(record[filled[0][0]]))
        prefers_plain = self._names_plain_text or not (is_usable and has_template)
        if prefers_plain and plain and record[plain[-1]] not in BLANKS:
            return plain
        return next(filter(None, (*filled, plain, *forms)), [self.text])

    def missing(self, place: str, names: Iterable[str]) -> InputError:
        found = ", ".join(json.dumps(name[:40]) for name in list(names)[:12]) or "none"
        return InputError(
            f'{place}: there is no field "{self.text}" (its fields: {found}). Set '
            "data.text_field, or data.prompt_field and data.completion_field, or "
            "data.messages_field, or fix the file"
        )

    @property
    def _conversation_forms(self) -> list[list[str]]:
        if self.messages is None:
            return []
        return [[self.messages], SHAREGPT, *([] if self._names_plain_text else [ALPACA])]

    @property
    def _names_plain_text(self) -> bool:
        return self[:3] != Fields()[:3]

    def _plain(self, present: set[str]) -> list[str]:
        pair = [self.prompt, self.completion]
        found = [self.text] if self.text in present else []
        return found + pair if self.text == "text" and set(pair) <= present else found


def _is_list(value: object) -> bool:
    """A table's cell holds a list as text."""
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def conversation_of(record: Mapping[str, Any], names: list[str]) -> Conversation:
    """`names` are the fields that hold it, from `Fields.chosen`."""
    if names == ALPACA:
        messages = _instruction(record)
    else:
        *prompts, messages = (checked_messages(_structured(record, name)) for name in names)
        messages = [message | {"weight": 0} for prompt in prompts for message in prompt] + messages
    if record.get("system") not in BLANKS:
        messages = _with_system(messages, _string(record, "system"))
    tools = checked_tools(_structured(record, "tools")) or []
    functions = checked_tools(_structured(record, "functions")) or []  # OpenAI's older form
    tools += [{"type": "function", "function": function} for function in functions]
    variables = checked_kwargs(_structured(record, "chat_template_kwargs"))
    return Conversation(messages, tools or None, variables)


def is_conversation(record: Mapping[str, Any], names: list[str], fields: Fields) -> bool:
    """A prompt and a completion are one too, if they are lists of messages."""
    if names == [fields.prompt, fields.completion]:
        return all(isinstance(record[name], list) for name in names)
    return names != [fields.text]


def _with_system(messages: list[Message], system: str) -> list[Message]:
    """The `system` text beside the messages goes first, unless their own system turn holds it."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if system.strip() not in messages[0]["content"]:
        raise InputError('"system" differs from the system message; keep one of them')
    return messages


def _instruction(record: Mapping[str, Any]) -> list[Message]:
    """The user's turn is the instruction and the input, with a blank line between them."""
    asked = [_string(record, n) for n in ("instruction", "input") if record.get(n) not in BLANKS]
    answer, history = _string(record, "output"), _structured(record, "history") or []
    if not asked:
        raise InputError('"instruction" is empty')
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise InputError(f'"history" is {shown(history)}, not a list of [instruction, output]')
    return checked_messages(
        [
            {"role": role, "content": content}
            for pair in (*history, ("\n\n".join(asked), answer))
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    )


def _string(record: Mapping[str, Any], name: str) -> str:
    if not isinstance(text := record[name], str):
        raise InputError(f'"{name}" is {shown(text)}, not a string')
    return text


def _structured(record: Mapping[str, Any], name: str) -> object:
    """A table's cell holds a list as JSON, or in Python's syntax if pandas wrote it."""
    if not isinstance(value := record.get(name), str) or not value.strip():
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
        raise InputError(f'"{name}" is the text {shown(value)}, not a list in JSON') from error
