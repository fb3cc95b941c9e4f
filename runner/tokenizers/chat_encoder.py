"""From a conversation to training records, in which each turn follows its generation prompt.

Turns share a record while each prompt continues the text before it. Where a template rewrites the
past, as by removing earlier reasoning, a new record begins, which learns only the later turns.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.errors import InputError
from runner.tokenizers.chat_dialect import Content, without_reasoning
from runner.tokenizers.chat_template import ChatTemplate, drops_message, prints_date
from runner.tokenizers.chat_turns import DROP_CALL_TEXT, Turn
from runner.tokenizers.chat_windows import generated_turns
from runner.tokenizers.messages import Conversation, Message, is_learned
from runner.tokenizers.tokenizer import Ids, Tokenizer

RENDERING_VERSION = 2  # part of the cache's key; raise it when a conversation's tokens change


class ChatOptions(NamedTuple):
    """`data.chat_date` and `data.chat_drop`."""

    date: str | None = None
    drop: tuple[str, ...] = ()

    def cache_key(self, tokenizer: Tokenizer) -> list[object]:
        """What decides a conversation's tokens, besides the tokenizer."""
        if not tokenizer.settings.get("chat_template"):
            return []
        return [RENDERING_VERSION, sorted(self.drop), self.date if prints_date(tokenizer) else None]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self.template, self.drop = ChatTemplate(tokenizer, options.date), options.drop

    def encode(self, conversation: Conversation) -> list[tuple[Ids, NDArray[np.bool_]]]:
        """For each record: its ids, and whether each is part of a learned turn or ends one."""
        conversation = self.template.adapted(self._without_dropped_parts(conversation))
        conversation = self._with_greeting_as_context(conversation)
        indices = [i for i, message in enumerate(conversation.messages) if is_learned(message)]
        joined = _joined(generated_turns(self.template, conversation, indices))
        if not (records := [record for record in joined if record.learned]):
            raise InputError("there is no assistant's turn to learn")
        self._check_context(conversation, indices, records)
        texts = [record.text + record.trailer for record in records]
        if indices[-1] + 1 < len(conversation.messages):  # they are read, but teach nothing
            whole = self.template.render(conversation)
            texts[-1] = whole if whole.startswith(records[-1].text) else texts[-1]
        return list(map(self._encoded, texts, records))

    def _encoded(self, text: str, record: Turn) -> tuple[Ids, NDArray[np.bool_]]:
        """A token that spans a turn's edge is learned."""
        ids, offsets = self.template.encode(text)
        starts, stops = np.array([*record.learned, (len(text), len(text) + 1)]).T
        next_span = np.searchsorted(stops, offsets[:, 0], side="right")
        return ids, starts[next_span] < offsets[:, 1]

    def _with_greeting_as_context(self, conversation: Conversation) -> Conversation:
        """Some templates write no turn until a user has spoken, so none is ever generated there."""
        messages = conversation.messages.copy()
        asked = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
        if not any(map(is_learned, messages[asked:])):
            return conversation
        for index in (index for index in range(asked) if is_learned(messages[index])):
            try:
                self.template.render(conversation.before(index + 1))
            except InputError:
                messages[index] = messages[index] | {"weight": 0}
        return conversation._replace(messages=messages)

    def _check_context(
        self, conversation: Conversation, indices: list[int], records: list[Turn]
    ) -> None:
        """Each message that isn't learned must be in the prompt of a later turn."""
        template, messages, text = self.template, conversation.messages, records[-1].text
        template.check_tools(conversation, text, "; data.chat_drop=[tools] trains without them")
        for name, value in (conversation.variables or {}).items():
            if value not in ("", [], {}) and not template.reads(name):
                raise InputError(
                    f"the chat template has no variable {name}; "
                    "data.chat_drop=[chat_template_kwargs] trains without the records' variables"
                )
        given = [index for index in range(indices[-1]) if not is_learned(messages[index])]
        for index in given:
            template.check_calls(messages[index], index, text)
        for index in template.dropped(conversation.before(indices[-1]), given) if given else ():
            next_turn = next(later for later in indices if later > index)
            if template.dropped(conversation.before(next_turn), [index]):
                raise InputError(drops_message(conversation, index) + _advice(messages[index]))

    def _without_dropped_parts(self, conversation: Conversation) -> Conversation:
        messages, tools, variables = conversation
        if "system" in self.drop:
            messages = [message for message in messages if message["role"] != "system"]
        if "reasoning" in self.drop:
            messages = [without_reasoning(m) if m["role"] == "assistant" else m for m in messages]
        if "call_text" in self.drop:
            messages = [_without_text(m) if "tool_calls" in m else m for m in messages]
        return Conversation(
            messages,
            None if "tools" in self.drop else tools,
            None if "chat_template_kwargs" in self.drop else variables,
        )


def _joined(turns: Iterator[Turn]) -> Iterator[Turn]:
    """Each longest run of turns that continue each other, as its last turn with all their spans."""
    if (record := next(turns, None)) is None:
        return
    for turn in turns:
        if turn.continues(record):
            record = turn._replace(learned=record.learned + turn.learned)
        else:
            yield record
            record = turn
    yield record


def _without_text(message: Message) -> Message:
    return message | {"content": Content.of(message).block}


def _advice(message: Message) -> str:
    """How to train without the text of a message that the template drops."""
    if message["role"] == "system":
        return "; data.chat_drop=[system] trains without it"
    return f"; {DROP_CALL_TEXT}" if "tool_calls" in message else ""
