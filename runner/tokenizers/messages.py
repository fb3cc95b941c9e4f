"""Checking a conversation, and giving the many spellings of its messages one form."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from runner.errors import InputError

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "ipython")},
    "developer": "system",  # OpenAI's newer name
    "function": "tool",  # and its older one
    # ShareGPT's speakers
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **{"human": "user", "observation": "tool", "function_response": "tool"},
}
SHAREGPT_KEYS = {"from": "role", "value": "content"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates read any of them
# The names under which fine-tuning tools say whether a turn is learned, and the value that says no.
LOSS_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "step_loss_mask"), 0),
    **dict.fromkeys(("train", "training", "trainable"), 0),
    "masked": 1,
}
CALL_FORM = '{"function": {"name": ..., "arguments": ...}}'


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None  # the JSON schemas of the functions that the assistant may call
    variables: dict[str, Any] | None = None  # for the template: its `chat_template_kwargs`

    def before(self, index: int, *following: Message) -> "Conversation":
        """The messages before `index`, and then the `following` ones."""
        return self._replace(messages=[*self.messages[:index], *following])


def checked_conversation(
    messages: object, tools: object = None, variables: object = None
) -> Conversation:
    return Conversation(checked_messages(messages), checked_tools(tools), checked_kwargs(variables))


def checked_messages(messages: object) -> list[Message]:
    """From the OpenAI or the ShareGPT form.

    Each message gets a `role` and a text as `content`. Calls become `tool_calls`, reasoning goes
    under all of `REASONING_KEYS`, and a turn that isn't learned has a `weight` of 0.
    """
    if not isinstance(messages, list) or not messages:
        raise InputError(
            f"the conversation is {shown(messages)}, not a list of messages such as "
            '{"role": "user", "content": "..."}'
        )
    checked = []
    for number, message in enumerate(messages, 1):
        try:
            checked.append(_checked(_decoded(message), number))
        except InputError as error:
            raise InputError(f"message {number} {error}") from error
    _link_results(checked)
    return checked


def checked_tools(tools: object) -> list[Any] | None:
    if not isinstance(tools := tools or [], list):
        raise InputError(f'"tools" is {shown(tools)}, not a list of JSON schemas')
    return list(map(_decoded, tools)) or None


def checked_kwargs(variables: object) -> dict[str, Any] | None:
    """A null variable counts as not given."""
    if not isinstance(variables := variables or {}, dict):
        raise InputError(f'"chat_template_kwargs" is {shown(variables)}, not an object')
    return {str(name): value for name, value in variables.items() if value is not None} or None


def is_message(value: object) -> bool:
    """Whether it has a speaker and a message's content, unlike other JSON that a reply may hold."""
    if not isinstance(value, dict):
        return False
    has_speaker = str(value.get("role", value.get("from"))).lower() in ROLES
    return has_speaker and not value.keys().isdisjoint(("content", "value", "tool_calls"))


def is_learned(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def with_reasoning(message: Message, reasoning: str) -> Message:
    """`message` with this reasoning in place of its own, or with none if that is blank."""
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return others | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning.strip() else others


def shown(value: object) -> str:
    """The start of a value, for an error message."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:40]}..."


def _decoded(value: object) -> object:
    """Tables hold objects whose keys differ from row to row as JSON text."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _checked(given: object, number: int) -> Message:
    if not isinstance(given, dict):
        raise InputError(f"is {shown(given)}, not an object with a role and content")
    # Parquet and OpenAI's clients fill in the keys that a message lacks.
    message = {SHAREGPT_KEYS.get(k, str(k)): v for k, v in given.items() if v not in (None, [])}
    if "role" not in message:
        raise InputError('has no "role"')
    speaker = str(message["role"]).strip().lower()
    if (role := ROLES.get(speaker)) is None:
        raise InputError(
            f"has the role {shown(message['role'])}; use system, user, assistant or tool"
        )
    if speaker == "function_call" and "content" in message:  # its text is the call
        message["function_call"] = message.pop("content")
    if calls := _calls(message, number):
        message["tool_calls"] = calls
    if "refusal" in message and not message.get("content"):  # OpenAI's name for such a reply
        message["content"] = message.pop("refusal")
    if not calls and "content" not in message:
        raise InputError('has no "content"')
    text, thought = _texts(message.get("content", ""))
    message = with_reasoning(message, _reasoning(message, thought))
    return message | {"role": role, "content": text} | _weight(message)


def _calls(message: Message, number: int) -> list[Message]:
    """Takes the calls out of `message`. The older `function_call` has no id, so it gets one."""
    calls = _decoded(message.pop("tool_calls", None) or [])
    older = _decoded(message.pop("function_call", None) or [])
    if not isinstance(calls, list):
        raise InputError(f"has tool_calls that are not a list of {CALL_FORM}")
    checked = [_call(call, f"tool_calls that are not a list of {CALL_FORM}") for call in calls]
    for index, function in enumerate(older if isinstance(older, list) else [older]):
        fault = f'the function_call {shown(function)}, not {{"name": ..., "arguments": ...}}'
        call_id = f"c{number:06d}{index:02d}"  # some templates insist on nine letters and digits
        checked.append({"id": call_id} | _call({"function": function}, fault))
    return checked


def _call(given: object, fault: str) -> Message:
    if not isinstance(call := _decoded(given), dict):
        raise InputError(f"has {fault}")
    call = {key: value for key, value in call.items() if value is not None}
    function = call.get("function") or {k: v for k, v in call.items() if k not in ("id", "type")}
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f"has {fault}")
    if function.get("arguments") in (None, ""):
        function = function | {"arguments": function.get("parameters") or {}}
    return call | {"type": call.get("type", "function"), "function": function}


def _link_results(messages: list[Message]) -> None:
    """A tool's result that names no call answers the next of the preceding turn's calls."""
    calls: Iterator[Message] = iter(())
    for message in messages:
        if message["role"] != "tool":
            calls = iter(message.get("tool_calls", ()))
        elif "id" in (call := next(calls, {})):
            message.setdefault("tool_call_id", call["id"])


def _reasoning(message: Message, in_parts: str) -> str:
    texts = {key: message[key] for key in REASONING_KEYS if key in message}
    for key, text in texts.items():
        if not isinstance(text, str):
            raise InputError(f"has the {key} {shown(text)}, not a string")
    if len(different := set(filter(str.strip, [*texts.values(), in_parts]))) > 1:
        raise InputError("has two different texts as its reasoning; keep one")
    return different.pop() if different else ""


def _weight(message: Message) -> dict[str, int]:
    weights = set()
    for key in filter(message.__contains__, LOSS_KEYS):
        if message[key] in (0, 1):
            weights.add(int(message[key] != LOSS_KEYS[key]))
        elif key == "weight":  # under the other names, it is metadata, such as a measured loss
            raise InputError(f"has the weight {shown(message[key])}; use 0 or 1")
    if len(weights) > 1:
        raise InputError("has keys that disagree on whether it is learned; keep only its weight")
    return {"weight": weights.pop()} if weights else {}


def _texts(content: object) -> tuple[str, str]:
    """The text of a message's content, and that of its reasoning parts."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list):
        raise InputError(f"has the content {shown(content)}, not a string or a list of text parts")
    texts, thoughts = list[str](), list[str]()
    for part in content:
        kind = part.get("type") or "text" if isinstance(part, dict) else "text"
        if kind not in ("text", *REASONING_KEYS):
            raise InputError(f"has a part of type {shown(kind)}, but only text is supported")
        text = part.get(kind) or part.get("text") if isinstance(part, dict) else None
        if not isinstance(text, str):
            raise InputError(f'has the part {shown(part)}, not {{"type": "text", "text": "..."}}')
        (texts if kind == "text" else thoughts).append(text)
    return "".join(texts), "".join(thoughts)
