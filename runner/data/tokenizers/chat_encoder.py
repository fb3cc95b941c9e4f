"""From a conversation to training records, in which each turn follows its generation prompt.

Turns share a record while each prompt continues the text before it. Where a template rewrites the
past, as by removing earlier reasoning, a new record begins, which learns only the later turns.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.data.tokenizers.chat_dialect import END_THINK
from runner.data.tokenizers.chat_template import ChatTemplate, drops_message, prints_date
from runner.data.tokenizers.chat_turns import Span, Turn, generated_turn
from runner.data.tokenizers.messages import Conversation, Message, is_learned, with_reasoning
from runner.data.tokenizers.tokenizer import Ids, Tokenizer
from runner.errors import InputError

RENDERING_VERSION = 2  # part of the cache's key; raise it when a conversation's tokens change
WINDOW = 8  # turns

Addition = tuple[
    str, list[Span]
]  # the text that a turn adds to a record, and what of it is learned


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
        indices = [i for i, message in enumerate(conversation.messages) if is_learned(message)]
        joined = _joined(self._turns(conversation, indices))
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

    def _turns(self, conversation: Conversation, indices: list[int]) -> Iterator[Turn]:
        """The turns of these messages. A long run of them comes joined already."""
        done = 0
        while len(indices) - done > WINDOW:
            first = generated_turn(self.template, conversation, indices[done])
            added = list(self._continuations(conversation, indices[done:]))
            following = indices[done + 1 : done + 1 + len(added)]
            done += 1 + len(added)
            yield first
            if following:
                yield from self._verified(conversation, first, added, following)
        for index in indices[done:]:
            yield generated_turn(self.template, conversation, index)

    def _continuations(self, conversation: Conversation, indices: list[int]) -> Iterator[Addition]:
        """What each turn after the first adds to the text, until one rewrites the past.

        Rendering each turn after all that precedes it takes quadratic time. So each window of turns
        is rendered after a short context: the system's text and the user's latest message.
        """
        messages = conversation.messages
        system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        asked = (i if message["role"] == "user" else 0 for i, message in enumerate(messages))
        question = list(itertools.accumulate(asked, max))
        for at in range(0, len(indices) - 1, WINDOW):
            group = indices[at : at + WINDOW + 1]  # from the last turn of the previous window
            context = [*system, messages[question[group[0]]]]
            window = conversation._replace(messages=context + messages[group[0] : group[-1] + 1])
            places = (index - group[0] + len(context) for index in group)
            turns = (generated_turn(self.template, window, place) for place in places)
            try:
                for earlier, turn in itertools.pairwise(turns):
                    if not turn.continues(earlier):
                        return
                    cut = len(earlier.text)
                    yield turn.text[cut:], [(a - cut, b - cut) for a, b in turn.learned]
            except InputError:  # the whole conversation decides, and has the right numbers
                return

    def _verified(
        self, conversation: Conversation, first: Turn, added: list[Addition], indices: list[int]
    ) -> Iterator[Turn]:
        """The `added` turns as one, if they add up to the last one's true rendering."""
        last = generated_turn(self.template, conversation, indices[-1])
        texts = [first.text, *(text for text, _ in added)]
        if "".join(texts) == last.text:
            placed = zip(itertools.accumulate(map(len, texts)), added, strict=False)
            learned = [(at + a, at + b) for at, (_, spans) in placed for a, b in spans]
            yield last._replace(learned=learned)
        else:  # as with a template that numbers its turns
            yield from (generated_turn(self.template, conversation, index) for index in indices)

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
                is_system = messages[index]["role"] == "system"
                advice = "; data.chat_drop=[system] trains without it" if is_system else ""
                raise InputError(drops_message(conversation, index) + advice)

    def _without_dropped_parts(self, conversation: Conversation) -> Conversation:
        messages, tools, variables = conversation
        if "system" in self.drop:
            messages = [message for message in messages if message["role"] != "system"]
        if "reasoning" in self.drop:
            messages = [_without_reasoning(m) if m["role"] == "assistant" else m for m in messages]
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


def _without_reasoning(message: Message) -> Message:
    _, found, answer = message["content"].partition(END_THINK)
    return with_reasoning(message, "") | ({"content": answer.lstrip("\n")} if found else {})
