"""The turns of a long conversation, in linear time.

Rendering each turn after all that precedes it takes quadratic time. So a few turns at a time are
rendered in a short conversation, a window, to find what each adds to the text before it. One
rendering of the true conversation then checks the sum.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from runner.errors import InputError
from runner.tokenizers.chat_template import ChatTemplate
from runner.tokenizers.chat_turns import Span, Turn, generated_turn
from runner.tokenizers.messages import Conversation

WINDOW = 8  # turns


class Window(NamedTuple):
    conversation: Conversation
    places: list[int]  # of the turns' messages in it


class Addition(NamedTuple):
    """What a turn adds to the text of the turn before it."""

    text: str
    learned: list[Span]  # within `text`


def generated_turns(
    template: ChatTemplate, conversation: Conversation, indices: list[int]
) -> Iterator[Turn]:
    """The turns of these messages. A long run of them comes joined already."""
    while indices:
        first = generated_turn(template, conversation, indices[0])
        yield first
        windows = _windows(conversation, indices) if len(indices) > WINDOW else iter(())
        additions = list(_additions(template, windows))
        following, indices = indices[1 : 1 + len(additions)], indices[1 + len(additions) :]
        if not following:
            continue
        last = generated_turn(template, conversation, following[-1])
        if first.text + "".join(each.text for each in additions) == last.text:
            yield last._replace(learned=_learned(additions, start=len(first.text)))
        else:  # as with a template that numbers its turns
            yield from (generated_turn(template, conversation, index) for index in following)


def _windows(conversation: Conversation, indices: list[int]) -> Iterator[Window]:
    """Each has the system's text, the user's latest message, and turns from the last one's last."""
    messages = conversation.messages
    system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    asked = (i if message["role"] == "user" else 0 for i, message in enumerate(messages))
    latest_question = list(itertools.accumulate(asked, max))
    for at in range(0, len(indices) - 1, WINDOW):
        group = indices[at : at + WINDOW + 1]
        first, last = group[0], group[-1]
        context = [*system, messages[latest_question[first]]]
        window = conversation._replace(messages=context + messages[first : last + 1])
        yield Window(window, [len(context) + index - first for index in group])


def _additions(template: ChatTemplate, windows: Iterator[Window]) -> Iterator[Addition]:
    """Of each turn after the first, until one rewrites the past."""
    for conversation, places in windows:
        turns = (generated_turn(template, conversation, place) for place in places)
        try:
            for earlier, turn in itertools.pairwise(turns):
                if not turn.continues(earlier):
                    return
                known = len(earlier.text)
                yield Addition(turn.text[known:], _shifted(turn.learned, -known))
        except InputError:  # the whole conversation decides, and has the right numbers
            return


def _learned(additions: list[Addition], start: int) -> list[Span]:
    """Their spans, in a text that has them one after another from `start`."""
    spans = []
    for addition in additions:
        spans += _shifted(addition.learned, start)
        start += len(addition.text)
    return spans


def _shifted(spans: list[Span], by: int) -> list[Span]:
    return [(start + by, stop + by) for start, stop in spans]
