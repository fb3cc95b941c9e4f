"""The configured data, tokenized and ready for any rank to read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runner.config.data import DataConfig
from runner.data.builtin import builtin_documents
from runner.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    tokens: NDArray[np.uint16]
    fingerprint: str  # of the training data's content, wherever its files are


def choose_tokenizer(data: DataConfig) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    return Tokenizer()


def prepare_corpus(data: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """Tokenize what isn't yet. A `tokenizer` that came with weights replaces `data.tokenizer`."""
    tokenizer = tokenizer or choose_tokenizer(data)
    documents = [Path(path).expanduser().read_text("utf-8") for path in data.paths]
    ids = [[*tokenizer.encode(text), tokenizer.eod] for text in documents or builtin_documents()]
    tokens = np.concatenate(ids).astype(np.uint16)
    return Corpus(tokenizer, tokens, hashlib.sha256(tokens.tobytes()).hexdigest()[:16])
