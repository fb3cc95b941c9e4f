"""Between text and tokens: encoding a prompt as the model expects it, and decoding a completion."""

import itertools
import re
from collections.abc import Iterable, Sequence

from runner.config.model import ModelConfig
from runner.errors import InputError
from runner.inference.encoder_decoder import EncoderDecoder
from runner.inference.steps import PromptFormat
from runner.tokenizers.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to, until the rest is there


class PromptTooLongError(InputError):
    """The prompt has more tokens than the model has positions."""


class Codec:
    """A tokenizer, with one model's limits and `PromptFormat`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        format: PromptFormat | None = None,
        embedding_rows: int | None = None,
    ) -> None:
        self.tokenizer, self.format = tokenizer, format or PromptFormat(tokenizer)
        self.context = context  # the most tokens that the model reads
        self._added = self.format.added
        known = tokenizer.vocab_size + len(self._added)
        # The ids that both the model and the tokenizer have. Only these are read or sampled.
        self.vocab_size = min(known, embedding_rows or known)

    @classmethod
    def of(cls, model: ModelConfig, tokenizer: Tokenizer) -> "Codec":
        format = EncoderDecoder(model, tokenizer) if model.encoder_decoder else None
        return cls(tokenizer, model.positions, format, model.vocabulary)

    def encode(self, text: str, *, begin: bool = False) -> list[int]:
        """A prompt's ids, after BOS if the tokenizer adds it, `begin` is set or it is empty."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"character {error.start + 1} of the prompt isn't UTF-8") from error
        return self.checked(self.format.with_special_tokens(self._ids(text), begin))

    def checked(self, ids: list[int]) -> list[int]:
        if len(ids) > self.context:
            raise PromptTooLongError(
                f"the prompt has {len(ids)} tokens, which is too long: "
                f"the model reads at most {self.context}; shorten it"
            )
        if self.vocab_size <= (highest := max(ids, default=0)) < self.tokenizer.vocab_size:
            raise InputError(
                f"the prompt has the token {self.token_text(highest)} (id {highest}), but the "
                f"model's embedding has only {self.vocab_size} rows"
            )
        if not ids or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise InputError(f"a prompt needs one or more ids from 0 to {self.vocab_size - 1}")
        return ids

    def room_after(self, prompt: list[int]) -> int:
        """How many tokens can follow. The last of them is never read, so it takes no position."""
        return self.context - len(self.format.first_tokens(prompt)) + 1

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out."""
        return "".join(
            "".join(map(self.token_text, run)) if added else self.tokenizer.decode(run, True)
            for added, run in itertools.groupby(ids, self._added.__contains__)
        )

    def token_text(self, token: int) -> str:
        return self._added.get(token) or self.tokenizer.token_text(token)

    def _ids(self, text: str) -> list[int]:
        added = {name: [token] for token, name in self._added.items()}
        parts = re.split(f"({'|'.join(map(re.escape, added))})", text) if added else [text]
        # Unlike `encode`, this releases the GIL while it works on a long text.
        encoded = zip(parts, self.tokenizer.encode_batch(parts), strict=True)
        return [token for part, ids in encoded for token in added.get(part) or ids.tolist()]


class Transcript:
    """Incremental detokenization of one completion.

    It holds back partial characters, and text that may turn out to be part of a stop string.
    Unless it `streams` or has stop strings to look for, it decodes only once, in `close`.
    """

    def __init__(
        self, codec: Codec, before: Sequence[int], stop: Sequence[str], *, streams: bool = True
    ) -> None:
        self.text = ""
        self.stopped = False
        self._codec, self._stop = codec, stop
        # A token's text depends on those before it, so it is decoded after `_context`.
        self._context, self._pending = list(before), list[int]()
        self._settled = ""  # the text of all but the `_pending` tokens
        self._returned = 0
        self._closed, self._is_incremental = False, streams or bool(stop)

    def add(self, token: int) -> None:
        self._pending.append(token)
        if not self._is_incremental:
            return
        tail = self._pending_text()
        self._set_tail(tail.rstrip(INCOMPLETE))
        if tail and not tail.endswith(INCOMPLETE):
            self._context, self._pending, self._settled = self._pending, [], self._settled + tail

    def close(self) -> None:
        """Release what was held back, as no more tokens will come."""
        if not self.stopped:
            self._set_tail(self._pending_text())
        self._closed = True

    def take(self) -> str:
        """The text that became final since the last call."""
        end = len(self.text) - (0 if self._closed else self._partial_stop_length())
        piece, self._returned = self.text[self._returned : end], end
        return piece

    def _pending_text(self) -> str:
        context = self._codec.decode(self._context)
        both = self._codec.decode(self._context + self._pending)
        return both[len(context) :]

    def _set_tail(self, tail: str) -> None:
        text = self._settled + tail
        found = [at for stop in self._stop if (at := text.find(stop, self._returned)) >= 0]
        self.text, self.stopped = text[: min(found, default=None)], bool(found)

    def _partial_stop_length(self) -> int:
        """How many characters at the end may turn out to be part of a stop string."""
        for start in range(self._returned, len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self._stop):
                return len(self.text) - start
        return 0
