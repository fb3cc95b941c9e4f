"""The form in which one chat template takes reasoning and tool calls.

Templates disagree, and most fail silently on another form: one writes calls only if the content is
null, another quotes arguments that are JSON already. So each is tried once on small conversations.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from runner.errors import InputError
from runner.tokenizers.messages import Message, shown, with_reasoning

THINK, END_THINK = "<think>", "</think>"
INLINE_REASONING = re.compile(
    rf"\s*{THINK}.*?{END_THINK}|(?:(?!{THINK}|{END_THINK}).)*^{END_THINK}", re.DOTALL | re.MULTILINE
)
CUT_REASONING = "lockstep_cut_reasoning"  # a message's key: what stood before its content
QUESTION = {"role": "user", "content": "Hello"}

Render = Callable[[list[Message]], str]  # gives an empty text if the template fails


class Content(NamedTuple):
    """An assistant's content, split where its reasoning ends.

    Reasoning opens the content with `<think>`, and ends at the first `</think>`. If a prompt had
    the opening tag, the closing one must begin a line. Any other tag is part of the answer.
    """

    block: str  # the reasoning with its tags, if there is any
    answer: str

    @classmethod
    def of(cls, message: Message) -> "Content":
        content = message["content"] or ""
        end = found.end() if (found := INLINE_REASONING.match(content)) else 0
        return cls(content[:end], content[end:])

    @property
    def reasoning(self) -> str:
        return self.block.lstrip().removeprefix(THINK).removesuffix(END_THINK).strip("\n")


@dataclass(frozen=True)
class Dialect:
    # key: it reads a key such as `reasoning_content`. inline: it keeps a `<think>` block in the
    # content. cut: it removes that block from every turn. as given: it takes both forms, or none.
    reasoning: Literal["key", "inline", "cut", "as given"]
    arguments: Literal["object", "string", "as given"]
    no_content: str | None  # the content of a turn that only calls
    tool_role: str

    @classmethod
    def of(cls, source: str, render: Render) -> "Dialect":
        roles = set(re.findall(r"""["'](tool|observation)["']""", source))
        tool_role = "observation" if roles == {"observation"} else "tool"
        return cls(_reasoning_form(source, render), *_call_form(render), tool_role)

    def adapted(self, message: Message) -> Message:
        """A checked message, in the template's form."""
        if message["role"] == "tool":
            return message | {"role": self.tool_role}
        if message["role"] != "assistant":
            return message
        message = self._with_reasoning_in_place(message)
        if "tool_calls" not in message:
            return message
        content = message["content"] if message["content"].strip() else self.no_content
        calls = [self._adapted_call(call) for call in message["tool_calls"]]
        return message | {"content": content, "tool_calls": calls}

    def _with_reasoning_in_place(self, message: Message) -> Message:
        content, reasoning = Content.of(message), message.get("reasoning_content", "").strip()
        block = f"{THINK}\n{reasoning}\n{END_THINK}\n\n" if reasoning else ""
        if self.reasoning == "key" and content.block and not block:
            return with_reasoning(without_reasoning(message), content.reasoning)
        if self.reasoning == "inline" and reasoning not in content.block:
            return message | {"content": block + message["content"]}
        if self.reasoning == "cut":
            return message | {"content": content.answer, CUT_REASONING: content.block or block}
        return message

    def _adapted_call(self, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if self.arguments == "string" and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif self.arguments == "object" and isinstance(arguments, str):
            try:
                arguments = json.loads(arguments, strict=False)
            except (ValueError, RecursionError) as error:
                raise InputError(f"a call's arguments {shown(arguments)} are not JSON") from error
        return call | {"function": call["function"] | {"arguments": arguments}}


def probe_call(arguments: object, content: str | None = "") -> Message:
    function = {"name": "probe_name", "arguments": arguments}
    call = {"id": "probe0001", "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def without_reasoning(message: Message) -> Message:
    block, answer = Content.of(message)
    return with_reasoning(message, "") | ({"content": answer.lstrip("\n")} if block else {})


def _reasoning_form(source: str, render: Render) -> Literal["key", "inline", "cut", "as given"]:
    answer, thought = {"role": "assistant", "content": "probe_answer"}, "probe_thought"
    by_key = render([QUESTION, with_reasoning(answer, thought)])
    block = f"{THINK}\n{thought}\n{END_THINK}\n\n"
    inline = render([QUESTION, answer | {"content": block + answer["content"]}])
    if thought in by_key:
        return "as given" if inline == by_key else "key"
    if answer["content"] in inline and thought not in inline:
        return "cut"
    return "inline" if THINK in source or END_THINK in source else "as given"


def _call_form(render: Render) -> tuple[Literal["object", "string", "as given"], str | None]:
    arguments = {"probe_key": "probe_value"}
    for content in ("", None):
        from_object, from_string = (
            render([QUESTION, probe_call(form, content)])
            for form in (arguments, json.dumps(arguments))
        )
        takes_string = json.dumps(arguments) in from_string
        takes_object = all(word in from_object for word in itertools.chain(*arguments.items()))
        if takes_string and takes_object and from_object == from_string:
            return "as given", content
        # A template that prints an object in Python's syntax expects JSON text.
        if takes_string and (not takes_object or "{'probe_key'" in from_object):
            return "string", content
        if takes_object:
            return "object", content
    return "as given", ""
