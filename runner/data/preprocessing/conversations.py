"""From a record in the `messages`, ShareGPT or Alpaca form to its conversation."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from runner.data.preprocessing.fields import ALPACA, BLANKS, Fields
from runner.errors import InputError
from runner.tokenizers.messages import (
    Conversation,
    Message,
    checked_kwargs,
    checked_messages,
    checked_tools,
    shown,
)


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
