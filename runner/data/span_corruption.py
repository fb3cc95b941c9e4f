"""T5's samples: the input has a sentinel for each hidden span, and the labels spell them out.

text    the quick brown fox jumps
tokens  the <0> fox <1> <end>          padded to its old length, with an `attention_mask`
labels  <0> quick brown <1> jumps <end>
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from runner.config.model import SpansConfig
from runner.data.preprocessing.corpus import Corpus
from runner.data.sample import IGNORE, Dataset, Sample
from runner.data.sample_format import SampleFormat
from runner.errors import InputError
from runner.tokenizers.tokenizer import Tokenizer

SENTINELS = 100  # as many as T5's vocabulary has


class SpanFormat(SampleFormat):
    full_windows = True  # it hides a fixed number of tokens

    def special_ids(self, tokenizer: Tokenizer) -> list[int]:
        return sentinels(tokenizer)

    def check_corpus(self, corpus: Corpus) -> None:
        for source in corpus.every_source:
            if source.summary.prompt_tokens:
                raise InputError(
                    f"{source.name} has prompts and completions, or conversations, but an "
                    "encoder-decoder model learns by filling in spans of plain text; use a "
                    "decoder, or set data.text_field"
                )
        if corpus.packing(self.config.data) == "records":
            raise InputError(
                "data.packing=records needs a decoder-only model; use data.packing=stream"
            )

    def from_text(self, dataset: Dataset, tokenizer: Tokenizer) -> Dataset:
        return SpanCorruption(dataset, self.config.model.spans, tokenizer, self.config.parallel.tp)


def sentinels(tokenizer: Tokenizer) -> list[int]:
    """The ids that stand for hidden spans: the tokenizer's own, or else new ones after its last."""
    own = [tokenizer.token_id(f"<extra_id_{index}>") for index in range(SENTINELS)]
    found = [token for token in own if token is not None]
    return found or list(range(tokenizer.vocab_size, tokenizer.vocab_size + SENTINELS))


class SpanCorruption:
    """A data set of corrupted windows. Labels are padded to a `multiple`, for sequence splits."""

    def __init__(
        self, dataset: Dataset, spans: SpansConfig, tokenizer: Tokenizer, multiple: int
    ) -> None:
        self.dataset, self.spans, self.multiple = dataset, spans, multiple
        self.sentinels, self.end = sentinels(tokenizer), tokenizer.eod

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        window = self.dataset[index]["tokens"].astype(np.int64)
        # Keyed by the text, not the seed, so that held-out samples are the same in every run.
        generator = np.random.default_rng([index, zlib.crc32(window.tobytes())])
        pieces = self._cut(window[:-1], generator)  # the end token takes the last place
        marks = [[mark] for mark in self.sentinels]
        kept = [part for pair in zip(pieces[::2], marks, strict=False) for part in pair]
        hidden = [part for pair in zip(marks, pieces[1::2], strict=False) for part in pair]
        tokens, labels = (np.concatenate([*parts, [self.end]]) for parts in (kept, hidden))
        return {
            "tokens": np.pad(tokens, (0, len(window) - len(tokens))),
            "attention_mask": np.arange(len(window)) < len(tokens),
            "labels": np.pad(labels, (0, -len(labels) % self.multiple), constant_values=IGNORE),
        }

    def _cut(
        self, text: NDArray[np.int64], generator: np.random.Generator
    ) -> list[NDArray[np.int64]]:
        """Pieces to keep and to hide in turn. Their numbers depend on the length alone."""
        hidden = min(max(round(len(text) * self.spans.share), 1), len(text) - 1)
        most = min(hidden, len(text) - hidden, len(self.sentinels))
        count = min(max(round(hidden / self.spans.mean_length), 1), most)

        def lengths(total: int) -> NDArray[np.int64]:
            edges = np.sort(generator.choice(total - 1, count - 1, replace=False)) + 1
            return np.diff(edges, prepend=0, append=total)

        in_turn = np.stack([lengths(len(text) - hidden), lengths(hidden)], 1).flatten()
        return np.split(text, in_turn.cumsum()[:-1])
