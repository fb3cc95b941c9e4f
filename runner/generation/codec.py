"""Prompts as the model takes them."""

from dataclasses import dataclass

from runner.config.errors import InputError
from runner.config.model import ModelConfig
from runner.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    context: int  # the most tokens that the model reads
    has_encoder: bool = False  # then the encoder reads the prompt, and the decoder starts afresh

    @classmethod
    def of(cls, model: ModelConfig, tokenizer: Tokenizer) -> "Codec":
        return cls(tokenizer, model.positions, model.encoder_decoder)

    @property
    def beginning(self) -> int:
        """The token that comes before a new document."""
        return self.tokenizer.eod if self.tokenizer.bos is None else self.tokenizer.bos

    def encode(self, text: str, *, begin: bool = False) -> list[int]:
        """The ids of a prompt. It starts a document if it is empty, or is asked to `begin` one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"character {error.start + 1} of the prompt isn't UTF-8") from error
        ids = self.tokenizer.encode(text, special=True)
        if self.has_encoder and ids[-1:] != [self.tokenizer.eod]:
            ids.append(self.tokenizer.eod)
        elif not self.has_encoder and (begin or not ids) and ids[:1] != [self.beginning]:
            ids.insert(0, self.beginning)
        return self.checked(ids)

    def checked(self, ids: list[int]) -> list[int]:
        if len(ids) > self.context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, which is too long: "
                f"the model reads at most {self.context}; shorten it"
            )
        if not ids or min(ids) < 0 or max(ids) >= self.tokenizer.vocab_size:
            raise InputError(
                f"a prompt needs one or more token ids from 0 to {self.tokenizer.vocab_size - 1}"
            )
        return ids

    def room_after(self, prompt: list[int]) -> int:
        """How many tokens can follow. The last of them is never read, so it takes no position."""
        return self.context if self.has_encoder else self.context - len(prompt) + 1
