"""One assistant's turn as the model would generate it: its generation prompt, and what follows.

Usually the conversation up to the turn renders as that prompt and then the turn. Where it doesn't,
the prompt is right, as it is what the model will be given:

    prompt     <user>Be brief. Hi<assistant><think>
    rendering  <user>Hi<assistant>Hello<end>          (without the system text and the reasoning)
    turn       <user>Be brief. Hi<assistant><think>A greeting.</think>Hello<end>

A turn is found by rendering, and never by searching for its text, which a template may trim and a
user may quote.
"""

import itertools
import json
import os
import re
from typing import NamedTuple

from runner.errors import InputError
from runner.tokenizers.chat_dialect import CUT_REASONING, END_THINK, THINK, Content
from runner.tokenizers.chat_template import MARK, MARKED_TURN, ChatTemplate, TemplateError
from runner.tokenizers.jinja_sandbox import AROUND_GENERATION
from runner.tokenizers.messages import Conversation, Message

GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
THINK_TAG = re.compile(f"{THINK}|{END_THINK}")
EMPTY_REASONING = re.compile(rf"\A\s*({THINK})?\s*{END_THINK}")
UNFINISHED_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")
DROP_REASONING = "data.chat_drop=[reasoning] trains without it"
DROP_CALL_TEXT = "data.chat_drop=[call_text] trains without it"

Span = tuple[int, int]  # a start and a stop in the rendered text


class Turn(NamedTuple):
    text: str  # the generation prompt, and the turn through its end token
    start: int  # where the prompt stops
    learned: list[Span]
    trailer: str  # what the template writes after the end token, if the conversation ends there

    def continues(self, earlier: "Turn") -> bool:
        """Whether the prompt holds the `earlier` turn and its prompt as they were generated."""
        return len(earlier.text) <= self.start and self.text.startswith(earlier.text)


def generated_turn(template: ChatTemplate, conversation: Conversation, index: int) -> Turn:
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
    template: ChatTemplate, conversation: Conversation, rendering: str, turn: Span
) -> list[Span]:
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
