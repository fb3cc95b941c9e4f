"""From a conversation to training records, in which each turn follows its generation prompt.

A record is ids [tokens], and whether each is learned [tokens]. `ChatEncoder.encode` has four steps.

1. Leave out the parts in `data.chat_drop`, and adapt the messages to the template.
2. Find each assistant's `Turn` as the model would generate it. That is done by rendering, and never
   by searching for its text, which a template may trim and a user may quote. Usually the rendering
   is the generation prompt and then the turn. Where it isn't, the prompt is right, as it is what
   the model will be given:

       prompt     <user>Be brief. Hi<assistant><think>
       rendering  <user>Hi<assistant>Hello<end>       (without the system text and the reasoning)
       turn       <user>Be brief. Hi<assistant><think>A greeting.</think>Hello<end>
       learned                                        ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^

3. Join turns into a record while each prompt continues the text before it. Where a template
   rewrites the past, as by removing earlier reasoning, a new record begins, which learns only the
   later turns.
4. Tokenize each record once, and turn its learned spans of characters into the mask.

Rendering each turn after all that precedes it takes quadratic time. So in a long conversation, a
few turns at a time are rendered in a short one, a window, to find what each adds to the text
before it. One rendering of the true conversation then checks the sum.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.errors import InputError
from runner.tokenizers.chat_dialect import (
    CUT_REASONING,
    END_THINK,
    THINK,
    Content,
    without_reasoning,
)
from runner.tokenizers.chat_template import (
    AROUND_GENERATION,
    MARK,
    MARKED_TURN,
    ChatTemplate,
    TemplateError,
    drops_message,
    prints_date,
)
from runner.tokenizers.messages import Conversation, Message, is_learned
from runner.tokenizers.tokenizer import Ids, Tokenizer

RENDERING_VERSION = 2  # part of the cache's key; raise it when a conversation's tokens change
WINDOW = 8  # turns
GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
THINK_TAG = re.compile(f"{THINK}|{END_THINK}")
EMPTY_REASONING = re.compile(rf"\A\s*({THINK})?\s*{END_THINK}")
UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")
DROP_REASONING = "data.chat_drop=[reasoning] trains without it"
DROP_CALL_TEXT = "data.chat_drop=[call_text] trains without it"

CharRange = tuple[int, int]  # a start and a stop in the rendered text


class Turn(NamedTuple):
    """An assistant's turn, or several that continue each other."""

    text: str  # the generation prompt, and the turn through its end token
    start: int  # where the prompt stops
    learned: list[CharRange]
    trailer: str  # what the template writes after the end token, if the conversation ends there

    def continues(self, earlier: "Turn") -> bool:
        """Whether the prompt holds the `earlier` turn and its prompt as they were generated."""
        return len(earlier.text) <= self.start and self.text.startswith(earlier.text)


class ChatOptions(NamedTuple):
    """`data.chat_date` and `data.chat_drop`."""

    date: str | None = None
    drop: tuple[str, ...] = ()

    def cache_key(self, tokenizer: Tokenizer) -> list[object]:
        """What decides a conversation's tokens, besides the tokenizer."""
        if not tokenizer.has_chat_template:
            return []
        return [RENDERING_VERSION, sorted(self.drop), self.date if prints_date(tokenizer) else None]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self.template, self.drop = ChatTemplate(tokenizer, options.date), options.drop

    def encode(self, conversation: Conversation) -> list[tuple[Ids, NDArray[np.bool_]]]:
        """For each record: its ids, and whether each is part of a learned turn or ends one."""
        conversation = self.template.adapted(self.without_dropped_parts(conversation))
        conversation = self._with_greeting_as_context(conversation)
        indices = [i for i, message in enumerate(conversation.messages) if is_learned(message)]
        joined = _joined(_generated_turns(self.template, conversation, indices))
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

    def without_dropped_parts(self, conversation: Conversation) -> Conversation:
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


def _joined(turns: Iterator[Turn]) -> list[Turn]:
    """Each longest run of turns that continue each other, as its last turn with all their spans."""
    records: list[Turn] = []
    for turn in turns:
        if records and turn.continues(records[-1]):
            records[-1] = turn._replace(learned=records[-1].learned + turn.learned)
        else:
            records.append(turn)
    return records


def _without_text(message: Message) -> Message:
    return message | {"content": Content.of(message).block}


def _advice(message: Message) -> str:
    """How to train without the text of a message that the template drops."""
    if message["role"] == "system":
        return "; data.chat_drop=[system] trains without it"
    return f"; {DROP_CALL_TEXT}" if "tool_calls" in message else ""


def _generated_turns(
    template: ChatTemplate, conversation: Conversation, indices: list[int]
) -> Iterator[Turn]:
    """The turns of these messages. A long run of them comes joined already."""
    while indices:
        first = _generated_turn(template, conversation, indices[0])
        yield first
        text, learned, count = first.text, list[CharRange](), 1
        for earlier, turn in _windowed_pairs(template, conversation, indices):
            shift = len(text) - len(earlier.text)
            learned += [(start + shift, stop + shift) for start, stop in turn.learned]
            text += turn.text[len(earlier.text) :]
            count += 1
        following, indices = indices[1:count], indices[count:]
        if not following:
            continue
        last = _generated_turn(template, conversation, following[-1])
        if text == last.text:
            yield last._replace(learned=learned)
        else:  # as with a template that numbers its turns
            yield from (_generated_turn(template, conversation, index) for index in following)


def _windowed_pairs(
    template: ChatTemplate, conversation: Conversation, indices: list[int]
) -> Iterator[tuple[Turn, Turn]]:
    """Each turn with the next, both rendered in a window, until one rewrites the past.

    A window has the system's text and the user's latest message. Neighbours share one turn.
    """
    if len(indices) <= WINDOW:
        return
    messages = conversation.messages
    system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    asked = (i if message["role"] == "user" else 0 for i, message in enumerate(messages))
    latest_question = list(itertools.accumulate(asked, max))
    for at in range(0, len(indices) - 1, WINDOW):
        group = indices[at : at + WINDOW + 1]
        first, last = group[0], group[-1]
        context = [*system, messages[latest_question[first]]]
        window = conversation._replace(messages=context + messages[first : last + 1])
        turns = (_generated_turn(template, window, len(context) + i - first) for i in group)
        try:
            for earlier, turn in itertools.pairwise(turns):
                if not turn.continues(earlier):
                    return
                yield earlier, turn
        except InputError:  # the whole conversation decides, and has the right numbers
            return


def _generated_turn(template: ChatTemplate, conversation: Conversation, index: int) -> Turn:
    """The turn of message `index` of an adapted conversation."""
    message = conversation.messages[index]
    rendering = template.render(conversation.before(index, message))
    _check_keeps_mentioned_tag(message, index, rendering)
    prompt = _generation_prompt(template, conversation, index)
    is_aligned = rendering.startswith(prompt)
    body = rendering[len(prompt) :] if is_aligned else _body(template, conversation, index)
    written, trailer = _ended(template, conversation, index, body)
    completion = _with_reasoning(prompt, message, written)
    _check_is_whole(template, message, index, completion)
    text = prompt + completion
    learned = [(len(prompt), len(text))]
    if (
        is_aligned
        and completion == written
        and GENERATION_TAG.search(template.source(conversation))
    ):
        learned = _tagged(template, conversation.before(index, message), rendering, learned[0])
    return Turn(text, len(prompt), learned, trailer)


def _generation_prompt(template: ChatTemplate, conversation: Conversation, index: int) -> str:
    try:
        return template.render(conversation.before(index), add_generation_prompt=True)
    except InputError:  # some templates refuse a conversation without a user's turn
        return template.render(conversation.before(index, MARKED_TURN)).partition(MARK)[0]


def _body(template: ChatTemplate, conversation: Conversation, index: int) -> str:
    """What the template writes for a turn after its opener, where the prompt differs."""
    earlier, message = conversation.messages[:index], conversation.messages[index]
    if earlier:  # only what follows the previous message's text is compared
        earlier[-1] = earlier[-1] | {"content": (earlier[-1]["content"] or "") + MARK}
    marked = conversation._replace(messages=earlier)
    other = {"role": "assistant", "content": "\ufdd4"}  # a text that no prompt begins
    prompt, with_other, rendering = (
        text.rpartition(MARK)[2]
        for text in (
            template.render(marked, add_generation_prompt=True),
            template.render(marked.before(index, other)),
            template.render(marked.before(index, message)),
        )
    )
    opener = UNFINISHED_TAG.sub("", os.path.commonprefix([prompt, with_other]))  # noqa: RUF071
    for spelling in (opener, opener.rstrip()):
        if rendering.startswith(spelling) and (spelling == opener or not _reasoning(message)):
            return rendering[len(spelling) :]
    if _reasoning(message):
        raise _no_place_for_reasoning(index)
    raise InputError(
        f"the chat template writes message {index + 1} in a way that can't follow its generation "
        "prompt"
    )


def _ended(
    template: ChatTemplate, conversation: Conversation, index: int, body: str
) -> tuple[str, str]:
    """The `body` through its end token, and the rest of it."""
    calls = "tool_calls" in conversation.messages[index]
    ending = template.ending(conversation, before_tool=calls)
    if ending.opens_next_turn:
        return body.removesuffix(ending.tail) + ending.closing, ""
    last = template.last_token(body, ending.trailer)
    if last != ending.token and not template.stops_at(last):  # some templates leave a call unended
        return body + ending.closing, ending.trailer
    written = body.removesuffix(ending.trailer)
    return written, body[len(written) :]


def _with_reasoning(prompt: str, message: Message, written: str) -> str:
    """Puts back the reasoning that a template has cut, and continues a block that the prompt opens.

    An answer can't stand inside that block, so the turn closes it if nothing else does.
    """
    opened, cut = prompt.rstrip(), message.get(CUT_REASONING)
    if cut and not opened.endswith(END_THINK):
        written = cut + EMPTY_REASONING.sub("", written)
    if not opened.endswith(THINK):
        return written
    if written.lstrip().startswith(THINK):
        return written.lstrip().removeprefix(THINK).removeprefix(prompt[len(opened) :])
    if Content.of(message).answer.strip() and END_THINK not in written:
        return f"{END_THINK}\n\n{written}"
    return written


def _check_keeps_mentioned_tag(message: Message, index: int, rendering: str) -> None:
    """Some templates split the content at any closing tag."""
    answer = Content.of(message).answer.strip()
    if END_THINK in answer and answer not in rendering:
        raise InputError(
            f"message {index + 1} has {END_THINK} in its answer, which the chat template takes for "
            f"the end of reasoning; reasoning goes before the answer, as one {THINK} block"
        )


def _check_is_whole(template: ChatTemplate, message: Message, index: int, completion: str) -> None:
    template.check_calls(message, index, completion)
    if not all(_holds(completion, text) for text in _reasoning(message)):
        raise _no_place_for_reasoning(index)
    if not all(_holds(completion, text) for text in THINK_TAG.split(Content.of(message).answer)):
        beside = f" beside its tool_calls; {DROP_CALL_TEXT}" if "tool_calls" in message else ""
        raise InputError(f"the chat template drops the text of message {index + 1}{beside}")


def _reasoning(message: Message) -> list[str]:
    """The texts of a message's reasoning, wherever it has them."""
    inline = message.get(CUT_REASONING) or Content.of(message).block
    texts = [message.get("reasoning_content", ""), *THINK_TAG.split(inline)]
    return list(filter(str.strip, texts))


def _holds(completion: str, text: str) -> bool:
    """A template may change white space, or quote a text as JSON."""
    if text.strip() in completion:
        return True
    forms = text, json.dumps(text.strip(), ensure_ascii=False)[1:-1]
    return any("".join(form.split()) in "".join(completion.split()) for form in forms)


def _no_place_for_reasoning(index: int) -> InputError:
    return InputError(
        f"the chat template has no place for the reasoning of message {index + 1} after its "
        "generation prompt. Use a template that has, or turn its thinking on in "
        f"data.chat_template_kwargs; {DROP_REASONING}"
    )


def _tagged(
    template: ChatTemplate, conversation: Conversation, rendering: str, turn: CharRange
) -> list[CharRange]:
    """The `generation` blocks of the last turn, and the end token if it follows them."""
    pieces = template.render(conversation, **{AROUND_GENERATION: MARK}).split(MARK)
    if "".join(pieces) != rendering or not len(pieces) % 2:
        raise TemplateError("the chat template changes the text of its generation blocks")
    edges = list(itertools.accumulate(map(len, pieces)))
    blocks = zip(edges[::2], edges[1::2], strict=False)
    spans = [(start, stop) for start, stop in blocks if stop > turn[0] or start == turn[0]]
    if spans:
        (start, stop), after = spans[-1], rendering[spans[-1][1] : turn[1]].strip()
        if after in ("", template.last_token(after)):
            spans[-1] = start, max(stop, turn[1])
    return spans
