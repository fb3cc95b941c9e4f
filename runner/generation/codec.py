"""Between a user's text and the ids that a model reads and writes."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from runner.config.model import ModelConfig
from runner.data.span_corruption import sentinels
from runner.data.tokenizers.tokenizer import Tokenizer
from runner.errors import InputError

SENTINEL = re.compile(r"(<extra_id_\d+>)")


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    context: int  # the most tokens that the model reads
    has_encoder: bool = False  # then the encoder reads the prompt, and the decoder starts afresh
    added: Mapping[int, str] = field(default_factory=dict)  # T5's sentinels, if the tokenizer lacks

    @classmethod
    def of(cls, model: ModelConfig, tokenizer: Tokenizer) -> "Codec":
        marks = enumerate(sentinels(tokenizer) if model.encoder_decoder else [])
        beyond = range(tokenizer.vocab_size, model.vocabulary)
        added = {token: f"<extra_id_{index}>" for index, token in marks if token in beyond}
        return cls(tokenizer, model.positions, model.encoder_decoder, added)

    @property
    def vocab_size(self) -> int:
        """Ids from here up only pad the model's vocabulary."""
        return self.tokenizer.vocab_size + len(self.added)

    def encode(self, text: str, *, begin: bool = False) -> list[int]:
        """The ids of a prompt. It begins a document if it is empty, or is asked to `begin` one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"character {error.start + 1} of the prompt isn't UTF-8") from error
        tokenizer, ids = self.tokenizer, self._ids(text)
        if self.has_encoder:
            return self.checked([*ids, tokenizer.eod])
        first = tokenizer.eod if tokenizer.bos is None else tokenizer.bos
        always_begins = tokenizer.encode("", special=True)[:1] == [tokenizer.bos]
        if (begin or always_begins or not ids) and ids[:1] != [first]:
            ids.insert(0, first)
        return self.checked(ids)

    def checked(self, ids: list[int]) -> list[int]:
        if len(ids) > self.context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, which is too long: "
                f"the model reads at most {self.context}; shorten it"
            )
        if not ids or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise InputError(f"a prompt needs one or more ids from 0 to {self.vocab_size - 1}")
        return ids

    def room_after(self, prompt: list[int]) -> int:
        """How many tokens can follow. The last of them is never read, so it takes no position."""
        return self.context if self.has_encoder else self.context - len(prompt) + 1

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out."""
        return "".join(
            "".join(map(self.token_text, run)) if added else self.tokenizer.decode(run, True)
            for added, run in itertools.groupby(ids, self.added.__contains__)
        )

    def token_text(self, token: int) -> str:
        return self.added.get(token) or self.tokenizer.token_text(token)

    def _ids(self, text: str) -> list[int]:
        marks = {name: [token] for token, name in self.added.items()}
        parts = SENTINEL.split(text) if marks else [text]
        # Unlike `encode`, this lets other threads run while it works on a long text.
        encoded = zip(parts, self.tokenizer.encode_batch(parts), strict=True)
        return [token for part, ids in encoded for token in marks.get(part) or ids.tolist()]
