"""From a text or a conversation to a `Prompt`: its ids, and how it is to be completed."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from runner.config.generate import GenerateConfig
from runner.data.preprocessing.prompt_records import PromptFields
from runner.errors import InputError
from runner.inference.chat import Chat
from runner.inference.codec import Codec
from runner.inference.completion import Completion, completions
from runner.inference.options import Options
from runner.tokenizers.messages import Conversation


@dataclass(frozen=True)
class Prompt:
    given: str | Conversation | None  # None for an unconditional sample
    ids: list[int]
    options: Options

    def as_json(self) -> dict[str, Any]:
        if isinstance(self.given, Conversation):
            return {"messages": self.given.messages}
        return {} if self.given is None else {"prompt": self.given}


class Prompter:
    """A text is continued as it stands, and a conversation gets the assistant's next turn.

    The chat template prints `date` in place of the present one.
    """

    def __init__(self, codec: Codec, config: GenerateConfig, date: str | None = None) -> None:
        self.codec, self._max_tokens, self._date = codec, config.max_tokens, date
        self.options = Options.of(config, codec.tokenizer.generation)

    @property
    def can_chat(self) -> bool:
        return self.codec.tokenizer.has_chat_template and self.codec.format.continues_prompt

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.codec, self._date)

    @functools.cached_property
    def reply_options(self) -> Options:
        return self.chat.for_reply(self.options.limited_to(self._max_tokens))

    def prompt(self, given: str | Conversation) -> Prompt:
        """Refuses one that the model has no room for."""
        if isinstance(given, Conversation):
            ids = self.codec.checked(self.chat.template.prompt(given))
            return Prompt(given, ids, self.reply_options)
        ids = self.codec.encode(given)
        self.options.max_tokens_after(len(self.codec.format.first_tokens(ids)))
        return Prompt(given, ids, self.options)


def prompt_in(value: object, can_chat: bool) -> str | Conversation:
    """A string, a record's `text`, or else its prompt as `eval.generate` reads it."""
    record = value if isinstance(value, dict) else {"text": value}
    if isinstance(text := record.get("text"), str) and record.get("prompt") is None:
        return text
    if (fields := PromptFields()).kind_of(record, can_chat).names:
        return fields.prompt_of(record, can_chat)
    if record.get("prompt") == "":
        return ""
    raise InputError(
        'it has no prompt; write it as {"prompt": "some text"}, or as '
        '{"messages": [{"role": "user", "content": "some text"}]}'
    )


def completions_of(prompts: Iterable[Prompt], codec: Codec, seed: int) -> Iterator[Completion]:
    """Seeded as by `completions`, and each with its prompt's own options."""
    prompts, again = itertools.tee(prompts)
    seeded = completions(codec, (prompt.ids for prompt in again), Options(), seed)
    for prompt, completion in zip(prompts, seeded, strict=True):
        yield Completion(codec, prompt.ids, prompt.options, completion.seed)
