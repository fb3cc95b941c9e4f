"""How a chat template writes a tool call, and reading one back from a reply.

    Qwen2.5, Qwen3         <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    Qwen3.5, Qwen3-Coder   <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    Llama 3.1 to 3.3       {"name": "f", "parameters": {"x": 1}}

The format and its tags are found by rendering a turn that calls a made-up function.
"""

import json
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from runner.errors import InputError
from runner.inference.serving.cursor import Cursor, Reading
from runner.inference.serving.tools import Schemas, typed_argument
from runner.tokenizers.chat_dialect import END_THINK, QUESTION, THINK, probe_call
from runner.tokenizers.chat_template import MARKED_TURN, ChatTemplate
from runner.tokenizers.messages import Conversation, Message, shown

# Llama 3 may put these around a call, though its template mostly doesn't.
PYTHON_TAG, END_OF_MESSAGE = "<|python_tag|>", "<|eom_id|>"
PROBE_NAME, PROBE_ARGUMENTS = "probe_name", {"probe_key": "probe_value"}
PROBE_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": PROBE_NAME, "description": "A probe.", "parameters": PROBE_SCHEMA},
}
TAG = r"<[^<>\s]+>"


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class CallFormat(ABC):
    # Matches the probe's call inside its tags. `head` is the part before the arguments.
    PATTERN: ClassVar[str]

    opener: str
    closer: str  # without one, a call is bare: it needs no opener where the answer begins
    head: str  # what the model writes for the probe's call, up to the arguments
    ends: tuple[str, ...]  # other tokens than the usual, with which a turn that calls may end

    def opening(self, names: list[str]) -> str:
        """How a reply begins that calls one of `names`. It stops where a token is likely to."""
        if len(names) == 1:
            return self.head.replace(PROBE_NAME, names[0]).rstrip(" ")
        return self.head.partition(PROBE_NAME)[0].removesuffix("=")

    def read(self, text: Cursor, schemas: Schemas, begins_answer: bool) -> Reading[Call | None]:
        """The call that comes next. If there is none, the cursor stops where that showed."""
        is_opened = yield from text.take(self.opener)
        if not is_opened and (self.closer or not begins_answer):
            return None
        name, arguments = yield from self._body(text, schemas)
        if not isinstance(name, str) or name not in schemas or not isinstance(arguments, dict):
            return None
        if self.closer and not (yield from text.take_word(self.closer)):
            return None
        try:
            spelled = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            spelled.encode()  # an escape may have spelled half of a surrogate pair
        except (ValueError, RecursionError):
            return None
        return Call(name, spelled)

    @abstractmethod
    def _body(self, text: Cursor, schemas: Schemas) -> Reading[tuple[object, object]]:
        """The name and the arguments, either of which is None in a malformed call."""


class JsonCalls(CallFormat):
    PATTERN = (
        rf'(?P<head>\{{\s*"name":\s*"{PROBE_NAME}",\s*"(?:arguments|parameters)":\s*)'
        r'\{\s*"probe_key":\s*"probe_value"\s*\}\s*\}'
    )

    def _body(self, text: Cursor, schemas: Schemas) -> Reading[tuple[object, object]]:
        start = text.at
        if not (yield from self._begins_call(text, schemas)):
            return None, None
        text.at = start
        yield from _skip_object(text)
        fields = _decoded(text.since(start)) or {}
        key = "arguments" if "arguments" in fields else "parameters"
        if fields.keys() - {"name", key, "type", "id"}:  # a call would lose what they hold
            return None, None
        arguments = fields.get(key, {} if self.closer else None)
        return fields.get("name"), _decoded(arguments) if isinstance(arguments, str) else arguments

    @staticmethod
    def _begins_call(text: Cursor, schemas: Schemas) -> Reading[bool]:
        """Other JSON mostly shows by its first key or name, so a stream needn't hold it back."""
        if not (yield from text.take_word("{")):
            return False
        if (yield from text.take_word('"name"')) and (yield from text.take_word(":")):
            names = (json.dumps(n, ensure_ascii=only) for n in schemas for only in (False, True))
            return bool((yield from text.take_word(*names)))
        return bool((yield from text.take_word('"arguments"', '"parameters"', '"type"')))


class XmlCalls(CallFormat):
    PATTERN = (
        rf"(?P<head><function={PROBE_NAME}>\s*)"
        r"<parameter=probe_key>\n?probe_value\n?</parameter>\s*</function>"
    )

    def _body(self, text: Cursor, schemas: Schemas) -> Reading[tuple[object, object]]:
        if not (yield from text.take_word("<function=")):
            return None, None
        name, arguments = (yield from text.until(">")), {}
        tag = yield from text.take_word("<parameter=", "</function>")
        while tag == "<parameter=":
            key = yield from text.until(">")
            value, tag = yield from self._value(text)
            if not key or "\n<parameter=" in value:  # a closing tag is missing
                return None, None
            value = value.removeprefix("\n").removesuffix("\n")
            arguments[key] = typed_argument(value, key, schemas.get(name or "", {}))
        return name, arguments if tag else None

    @staticmethod
    def _value(text: Cursor) -> Reading[tuple[str, str | None]]:
        """Nothing in a value is escaped, so it ends at the closing tag that another tag follows."""
        pieces, tag = [], None
        while not tag and (piece := (yield from text.until("</parameter>"))) is not None:
            pieces.append(piece)
            tag = yield from text.take_word("<parameter=", "</function>")
        return "</parameter>".join(pieces), tag


def call_format(template: ChatTemplate, variables: dict[str, Any] | None) -> CallFormat:
    """The template's format under these variables, or an `InputError` that says why it has none."""
    asked = Conversation([QUESTION], [PROBE_TOOL], variables)

    def rendered(*turns: Message) -> str:
        conversation = template.adapted(asked.before(1, *turns))
        return template.render(conversation, add_generation_prompt=not turns)

    prompt = rendered()
    template.check_tools(asked, prompt, "; set data.chat_template to one that takes tools")
    called = rendered(probe_call(PROBE_ARGUMENTS))
    if called.count(PROBE_NAME) == prompt.count(PROBE_NAME):
        raise InputError("the chat template writes no tool_calls, so their format is unknown")
    before_call = os.path.commonprefix([called, rendered(MARKED_TURN)])  # noqa: RUF071
    turn = called[len(before_call) :].rpartition(END_THINK)[2]
    ending = template.ending(asked, before_tool=True)
    end = template.last_token(turn, ending.trailer)
    end = end if end and not end.startswith("</") else ""  # some templates leave a call unended
    body = turn.removesuffix(ending.trailer).rstrip().removesuffix(end)
    others = {end, END_OF_MESSAGE} - {ending.token}
    ends = tuple(name for name in others if template.tokenizer.token_id(name) is not None)
    for kind in (JsonCalls, XmlCalls):
        pattern = rf"\s*(?P<opener>{TAG})?\s*{kind.PATTERN}\s*(?P<closer>{TAG})?\s*"
        if found := re.fullmatch(pattern, body):
            head = _after_prompt(prompt, called.removesuffix(turn), turn[: found.end("head")])
            return kind(found["opener"] or PYTHON_TAG, found["closer"] or "", head, ends)
    raise InputError(
        f"the chat template writes a call as {shown(body.strip())}, and the server reads only the "
        "formats of Qwen and Llama 3"
    )


def _after_prompt(prompt: str, before: str, call: str) -> str:
    """`call`, with the empty reasoning or the space that `before` has after the prompt."""
    if (before + call).startswith(prompt):
        return (before + call).removeprefix(prompt)
    closes_reasoning = prompt.rstrip().endswith(THINK) and before.endswith(END_THINK)
    return END_THINK + call if closes_reasoning else call.lstrip()


def _skip_object(text: Cursor) -> Reading[None]:
    """Move past a JSON object. If a brace is missing, stop before the next tag."""
    depth, is_quoted = 0, False
    while (character := (yield from text.peek())) and (is_quoted or character != "<"):
        text.at += 1
        if character == '"':
            is_quoted = not is_quoted
        elif character == "\\":
            yield from text.next()
        elif character in "{}" and not is_quoted:
            depth += 1 if character == "{" else -1
            if not depth:
                return


def _decoded(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
