"""Splitting a chat reply into its reasoning, its content and its tool calls, as it is generated.

    <think> reasoning </think> content <tool_call>...</tool_call> <tool_call>...</tool_call>

Only the tags and the white space around them are dropped. What turns out to be no call is content.
"""

import string
from dataclasses import dataclass, field

from runner.inference.serving.call_formats import Call, CallFormat
from runner.inference.serving.cursor import Cursor, Reading
from runner.inference.serving.tools import Schemas
from runner.tokenizers.chat_dialect import END_THINK, THINK


@dataclass(frozen=True)
class ReplyFormat:
    """What the replies to one request may hold."""

    has_reasoning: bool = False
    calls: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)  # of the functions that may be called
    parallel_calls: bool = True  # else all that follows the first call is dropped
    # The prompt may end with the first part of the reply, which is these two in turn.
    given: str = ""  # by the template or the client, so it isn't returned
    forced: str = ""  # by `tool_choice`


@dataclass
class ParsedReply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    def __init__(self, format: ReplyFormat) -> None:
        self.call_count = 0
        self._format, self._text = format, Cursor(format.given + format.forced)
        self._new, self._reading = ParsedReply(), self._read()

    def add(self, text: str, *, is_last: bool) -> ParsedReply:
        """The parts that `text` has made final."""
        self._text.text += text
        self._text.is_complete = is_last
        next(self._reading, None)
        new, self._new = self._new, ParsedReply()
        return new

    def _read(self) -> Reading[None]:
        text, format = self._text, self._format
        if format.has_reasoning and (yield from text.take_word(THINK)):
            yield from self._reasoning()
        if format.calls:
            yield from self._content_and_calls(format.calls)
            return
        while (yield from text.peek()):
            start, text.at = text.at, len(text.text)
            self._new.content += self._since(start)

    def _reasoning(self) -> Reading[None]:
        text, format = self._text, self._format
        if format.given == THINK:
            yield from text.take_word(THINK)  # a model may open the block again
            if format.calls and (yield from self._sees_call(format.calls)):
                return  # training puts a call here if its turn has no reasoning and no text
        yield from text.skip("\n")
        while (yield from text.peek()):
            start = text.at
            yield from text.skip("\n")
            if (yield from text.take(END_THINK)):
                yield from text.skip("\n")
                return
            yield from text.next()
            self._new.reasoning += self._since(start)

    def _sees_call(self, calls: CallFormat) -> Reading[bool]:
        text, start = self._text, self._text.at
        yield from text.skip()
        call = yield from calls.read(text, self._format.schemas, begins_answer=True)
        text.at = start
        return call is not None

    def _content_and_calls(self, calls: CallFormat) -> Reading[None]:
        text, has_content, follows_call = self._text, False, False
        separators = string.whitespace + ("" if calls.closer else ";")
        while (yield from text.peek()) and (self._format.parallel_calls or not self.call_count):
            gap = text.at
            yield from text.skip(separators if follows_call else string.whitespace)
            start = text.at
            if call := (yield from calls.read(text, self._format.schemas, not has_content)):
                if text.at > len(self._format.given):
                    self._new.calls.append(call)
                    self.call_count += 1
            else:
                if text.at == start:
                    yield from text.next()
                keeps_gap = not follows_call or (has_content and text.at > start)
                self._new.content += self._since(gap if keeps_gap else start)
                has_content = True
            follows_call = call is not None

    def _since(self, start: int) -> str:
        return self._text.since(max(start, len(self._format.given)))
