"""Checking the messages of a conversation, and giving them the form that chat templates read."""

import json
from typing import Any, NamedTuple

from runner.errors import InputError

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "ipython")},
    "developer": "system",  # OpenAI's newer name
    # ShareGPT's speakers
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **{"human": "user", "observation": "tool"},
}
SHAREGPT_KEYS = {"from": "role", "value": "content"}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None  # the JSON schemas of the functions that the assistant may call


def checked_messages(messages: object) -> list[Message]:
    """From the OpenAI or the ShareGPT form. Each message gets a `role` and a text as `content`."""
    if not isinstance(messages, list) or not messages:
        raise InputError(
            f"the conversation is {shown(messages)}, not a list of messages such as "
            '{"role": "user", "content": "..."}'
        )
    checked = []
    for number, message in enumerate(messages, 1):
        try:
            checked.append(_checked(message))
        except InputError as error:
            raise InputError(f"message {number} {error}") from error
    return checked


def shown(value: object) -> str:
    """The start of a value, for an error message."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:40]}..."


def _checked(given: object) -> Message:
    if not isinstance(given, dict):
        raise InputError(f"is {shown(given)}, not an object with a role and content")
    # Parquet and OpenAI's clients fill in the keys that a message lacks.
    message = {SHAREGPT_KEYS.get(k, str(k)): v for k, v in given.items() if v not in (None, [])}
    if "role" not in message:
        raise InputError('has no "role"')
    if (role := ROLES.get(str(message["role"]).strip().lower())) is None:
        raise InputError(
            f"has the role {shown(message['role'])}; use system, user, assistant or tool"
        )
    if "function_call" in message:
        raise InputError("has a function_call; write it as tool_calls")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"has the weight {shown(message['weight'])}; use 0 or 1")
    if not tool_names(message) and "content" not in message:
        raise InputError('has no "content"')
    return message | {"role": role, "content": _text(message.get("content", ""))}


def tool_names(message: Message) -> list[str]:
    """The functions that a message calls."""
    try:
        return [str((c.get("function") or c)["name"]) for c in message.get("tool_calls", ())]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            'has tool_calls that are not a list of {"function": {"name": ..., "arguments": ...}}'
        ) from error


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"has the content {shown(content)}, not a string or a list of text parts")
    for part in content:
        if isinstance(part, dict) and (kind := part.get("type") or "text") != "text":
            raise InputError(f"has a part of type {shown(kind)}, but only text is supported")
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise InputError(f'has the part {shown(part)}, not {{"type": "text", "text": "..."}}')
    return "".join(part["text"] for part in content)
