"""Text to token ids and back."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class Tokenizer:
    """One token for each byte of UTF-8, and one that ends a document."""

    vocab_size = 257
    eod = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i < self.eod).decode(errors="replace")

    def byte_lengths(self) -> NDArray[np.int64]:
        """How many bytes of text each id stands for."""
        return (np.arange(self.vocab_size) < self.eod).astype(np.int64)

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids."""
        return hashlib.sha256(b"byte").hexdigest()[:16]

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "kind.json").write_text(json.dumps({"kind": "byte"}))


def load_saved_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote to `folder`."""
    return Tokenizer()
