"""Chatting by the tokenizer's chat template: a conversation's prompt, and where a reply ends."""

import contextlib
import logging
from dataclasses import replace

from runner.errors import InputError
from runner.inference.codec import Codec
from runner.inference.completion import Completion
from runner.inference.options import Options
from runner.tokenizers.chat_template import ChatTemplate
from runner.tokenizers.messages import Conversation, Message

log = logging.getLogger(__name__)


class Chat:
    def __init__(self, codec: Codec, date: str | None = None) -> None:
        """The template prints `date` in place of the present time."""
        if not codec.format.continues_prompt:
            raise InputError("chat needs a decoder-only model")
        self.codec, self.template = codec, ChatTemplate(codec.tokenizer, date)
        self._end_of_turn = None
        with contextlib.suppress(InputError):  # without one, the model's own end tokens remain
            self._end_of_turn = self.template.end_of_turn

    def for_reply(self, options: Options, *, is_begun: bool = False) -> Options:
        """`is_begun` says that the prompt ends with the first part of the reply."""
        return replace(options, stop_token=self._end_of_turn, continues_prompt=is_begun)


class History:
    """The conversation of `generate.mode=chat`. It forgets the oldest turns to fit the context."""

    def __init__(self, chat: Chat, system: str | None, max_tokens: int | None) -> None:
        self._chat, self._max_tokens = chat, max_tokens
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []

    def ask(self, text: str) -> list[int]:
        """Add the user's turn, and return the prompt. A refused turn changes nothing."""
        codec, turns = self._chat.codec, [*self._turns, {"role": "user", "content": text}]
        ids = self._prompt(turns)
        reserved = min(self._max_tokens or codec.context, codec.context // 2)  # for the reply
        while len(turns) > 1 and codec.room_after(ids) < reserved:
            turns = turns[2:]
            ids = self._prompt(turns)
        codec.checked(ids)
        if (forgotten := len(self._turns) + 1 - len(turns)) > 0:
            log.warning(
                "the oldest %d turns are left out, as the model has %d positions",
                forgotten,
                codec.context,
            )
        self._turns = turns
        return ids

    def answered(self, reply: Completion) -> Completion:
        """Add the assistant's turn."""
        self._turns.append({"role": "assistant", "content": reply.text})
        if reply.ending == "length" and not reply.is_cut_by_context:
            log.warning("the reply is cut at generate.max_tokens=%d", self._max_tokens)
        return reply

    def _prompt(self, turns: list[Message]) -> list[int]:
        return self._chat.template.prompt(Conversation(self._system + turns))
