"""The configured data, tokenized and ready for any rank to read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runner.config.data import DataConfig
from runner.data.builtin import builtin_documents
from runner.data.tokenizer import Tokenizer, byte_tokenizer, char_tokenizer, load_tokenizer


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    tokens: NDArray[np.int32]
    fingerprint: str  # of the training data's content, wherever its files are


def choose_tokenizer(data: DataConfig) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    if data.tokenizer == "char":
        return char_tokenizer("".join(_documents(data)))
    return byte_tokenizer() if data.tokenizer == "byte" else load_tokenizer(data.tokenizer)


def _documents(data: DataConfig) -> list[str]:
    texts = [Path(path).expanduser().read_text("utf-8") for path in data.paths]
    return texts or builtin_documents()


def prepare_corpus(data: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """Tokenize what isn't yet. A `tokenizer` that came with weights replaces `data.tokenizer`."""
    tokenizer = tokenizer or choose_tokenizer(data)
    ids = [np.append(ids, tokenizer.eod) for ids in tokenizer.encode_batch(_documents(data))]
    tokens = np.concatenate(ids).astype(np.int32)
    return Corpus(tokenizer, tokens, hashlib.sha256(tokens.tobytes()).hexdigest()[:16])
