"""Chat templates: a conversation's token ids, and which of them the assistant wrote."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from runner.data.tokenizers.jinja_sandbox import AROUND_GENERATION, sandbox
from runner.data.tokenizers.messages import Conversation, Message, shown, tool_names
from runner.data.tokenizers.tokenizer import Ids, Tokenizer, load_tokenizer
from runner.errors import InputError

MARK = "\ufdd0\ufdd1"  # Unicode reserves these noncharacters for a program's internal use
GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
SURROGATE = re.compile("[\ud800-\udfff]")
ADD_TAGS = "enclose the assistant's text in {% generation %} and {% endgeneration %}"

Span = tuple[int, int]  # a start and a stop in the rendered text


class ChatTemplate:
    """Renders conversations as `transformers`' `apply_chat_template` does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (given := tokenizer.settings.get("chat_template")):
            raise InputError(
                "a conversation needs a chat template, and the tokenizer has none; set "
                "data.chat_template to a Jinja file, or to a model that has one"
            )
        self.tokenizer, self.sources = tokenizer, _by_name(given)
        self.compile = functools.cache(sandbox().from_string)
        self.special_tokens = {
            name: token
            for name, token in tokenizer.settings.items()
            if name.endswith("_token") and isinstance(token, str)
        }
        if isinstance(named := tokenizer.settings.get("extra_special_tokens"), dict):
            self.special_tokens |= named

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids after which the model writes the assistant's next turn."""
        text = self._render(conversation, add_generation_prompt=True)
        self._check_tools(conversation, text)
        if SURROGATE.search(text):
            raise InputError("the conversation isn't UTF-8")
        ids: list[int] = self.tokenizer.encode_with_offsets(text)[0].tolist()
        return ids

    def encode(self, conversation: Conversation) -> tuple[Ids, NDArray[np.bool_]]:
        """The ids, and for each whether it is part of an assistant's turn or ends one."""
        text = self._render(conversation)
        self._check_tools(conversation, text)
        is_tagged = GENERATION_TAG.search(self._source(conversation))
        spans = (self._tagged_turns if is_tagged else self._derived_turns)(conversation, text)
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        learned = np.zeros(len(ids), np.bool_)
        for start, stop in spans:
            learned |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        if not learned.any():
            raise InputError("there is no assistant's turn to learn; fix or remove this record")
        return ids, learned

    @functools.cached_property
    def end_of_turn(self) -> int:
        """The id of the token that the template puts after the assistant's text."""
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        _, found, after = self._render(Conversation(probe)).rpartition(MARK)
        if not found:
            raise InputError("the chat template leaves out the assistant's text")
        token = self.tokenizer.token_id(self._end_token_in(after)[1])
        assert token is not None
        return token

    def _source(self, conversation: Conversation) -> str:
        name = "tool_use" if conversation.tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise InputError(
                f"none of the tokenizer's chat templates ({', '.join(self.sources)}) is named "
                "default; save one as a Jinja file, and set data.chat_template to it"
            )
        return self.sources[name]

    def _render(self, conversation: Conversation, **variables: object) -> str:
        given = {"documents": None, "add_generation_prompt": False, **conversation._asdict()}
        source = self._source(conversation)
        try:
            return self.compile(source).render(self.special_tokens | given | variables)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template: {error}") from error
        except Exception as error:  # an expression in a template can raise anything
            raise InputError(f"the chat template fails: {error}") from error

    def _check_tools(self, conversation: Conversation, text: str) -> None:
        """A template that knows no tools leaves them out without an error."""
        for number, message in enumerate(conversation.messages, 1):
            names = tool_names(message)
            if names and not (self._reads("tool_calls") and all(name in text for name in names)):
                raise InputError(f"the chat template drops the tool_calls of message {number}")
        if conversation.tools and not self._reads("tools"):
            raise InputError("the chat template drops the conversation's tools")

    def _reads(self, name: str) -> bool:
        return any(re.search(rf"\b{name}\b", source) for source in self.sources.values())

    def _tagged_turns(self, conversation: Conversation, text: str) -> Iterator[Span]:
        """The template's `generation` blocks, each with the end-of-turn token that follows it."""
        pieces = self._render(conversation, **{AROUND_GENERATION: MARK}).split(MARK)
        if "".join(pieces) != text or not len(pieces) % 2:
            raise InputError("the chat template changes the text of its generation blocks")
        edges = list(itertools.accumulate(map(len, pieces)))
        spans = list(zip(edges[::2], edges[1::2], strict=False))
        turns = [message for message in conversation.messages if message["role"] == "assistant"]
        if not all(map(_is_learned, turns)):
            if len(spans) != len(turns):
                raise InputError("a turn with weight 0 needs one generation block for each turn")
            spans = list(itertools.compress(spans, map(_is_learned, turns)))
        end = re.compile(rf"\s*{re.escape(self.tokenizer.token_text(self.end_of_turn))}")
        for start, stop in spans:
            follows = end.match(text, stop)
            yield start, follows.end() if follows else stop

    def _derived_turns(self, conversation: Conversation, text: str) -> Iterator[Span]:
        """Each turn runs from its generation prompt through its end-of-turn token.

        A turn is found by rendering the conversation with a mark in its place, and never by
        searching for its text, which a template may trim and a user may quote.
        """
        messages = conversation.messages
        for index in (index for index, message in enumerate(messages) if _is_learned(message)):
            marked = messages.copy()
            marked[index] = {"role": "assistant", "content": MARK}
            before, *after = self._render(conversation._replace(messages=marked)).split(MARK)
            prompts = self._generation_prompt(conversation, index), before
            start = next((len(p) for p in prompts if p and text.startswith(p)), None)
            rest = after[0][self._end_token_in(after[0])[0] :] if len(after) == 1 else None
            if start is None or rest is None or not text[start:].endswith(rest):
                raise InputError(
                    f"message {index + 1} can't be found in the chat template's output; {ADD_TAGS}"
                )
            yield start, len(text) - len(rest)

    def _generation_prompt(self, conversation: Conversation, turn: int) -> str | None:
        """None if the template refuses the messages before `turn`, as when there are none."""
        earlier = conversation._replace(messages=conversation.messages[:turn])
        with contextlib.suppress(InputError):
            return self._render(earlier, add_generation_prompt=True)
        return None

    def _end_token_in(self, after: str) -> tuple[int, str]:
        """Where the token stops with which the text `after` a turn begins, and its name."""
        if (match := self._added_token.match(after)) is None:
            raise InputError(
                f"the chat template follows the assistant's text with {shown(after)}, which is "
                "no special token of this tokenizer, so the model could not learn to stop; end "
                "the turn with {{ eos_token }}"
            )
        return match.end(), match[1]

    @functools.cached_property
    def _added_token(self) -> re.Pattern[str]:
        names = sorted(filter(str.strip, self.tokenizer.control_tokens), key=len, reverse=True)
        return re.compile(rf"\s*({'|'.join(map(re.escape, names)) or '(?!)'})")


def with_chat_template(tokenizer: Tokenizer, name: str | None) -> Tokenizer:
    """`tokenizer` with the template of `data.chat_template`, which is saved along with it."""
    if name is None:
        return tokenizer
    if tokenizer.kind == "char":
        raise InputError("data.chat_template needs another data.tokenizer than char, such as byte")
    settings = tokenizer.settings | {"chat_template": _named_template(name)}
    settings.pop("split_special_tokens", None)  # a template writes special tokens as text
    changed = Tokenizer(tokenizer.definition, settings)
    changed.generation = tokenizer.generation
    try:
        ChatTemplate(changed).end_of_turn  # noqa: B018
    except InputError as error:
        raise InputError(f"data.chat_template={name}: {error}") from error
    return changed


def template_digest(tokenizer: Tokenizer) -> str:
    template = json.dumps(tokenizer.settings.get("chat_template"))
    return hashlib.sha256(template.encode()).hexdigest()[:16]


def _named_template(name: str) -> object:
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".json":
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"data.chat_template={name} can't be read: {error}") from error
    if template := load_tokenizer(name, "data.chat_template").settings.get("chat_template"):
        return template
    raise InputError(f"data.chat_template={name} has no chat template")


def _by_name(templates: Any) -> dict[str, str]:
    """tokenizer_config.json holds one template, or a list of named ones."""
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return templates if isinstance(templates, dict) else {"default": templates}


def _is_learned(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))
