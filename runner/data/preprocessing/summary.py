"""The counts, checksum and range of a data set's tokens, computed once and then cached."""

from typing import NamedTuple

import numpy as np

from runner.data.indexed import CHUNK, IndexedDataset
from runner.data.raw_tokens import RawTokens, TokenFile, open_tokens
from runner.progress import Advance

# The checksum is the sum of token i × BASE ** i. Unlike a hash, that of joined data follows from
# those of its parts, so it doesn't depend on how the tokens are shared out between files.
BASE, MODULUS = 0x9E3779B97F4A7C15, 2**64


class Summary(NamedTuple):
    tokens: int = 0
    checksum: int = 0
    lowest: int = 0  # the lowest id, if any is negative
    highest: int = 0
    documents: int = 0
    prompt_tokens: int = 0

    def then(self, other: "Summary") -> "Summary":
        """The summary of these tokens followed by the `other`'s."""
        return Summary(
            self.tokens + other.tokens,
            (self.checksum + other.checksum * pow(BASE, self.tokens, MODULUS)) % MODULUS,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.documents + other.documents,
            self.prompt_tokens + other.prompt_tokens,
        )


def summarize(file: TokenFile, advance: Advance) -> Summary:
    if isinstance(dataset := open_tokens(file), IndexedDataset):
        dataset.check_content()
    return summary_of(dataset, advance)


def summary_of(dataset: IndexedDataset | RawTokens, advance: Advance) -> Summary:
    """A file of bare ids counts as one document."""
    summary = Summary(documents=1)
    if isinstance(dataset, IndexedDataset):
        dataset.check_index()
        edges = dataset.prompt_edges.chunks() if dataset.prompt_edges else ()
        summary = Summary(
            documents=max(len(dataset.document_starts) - 1, 0),
            prompt_tokens=sum(int((chunk[1::2] - chunk[::2]).sum()) for chunk in edges),
        )
    powers = np.full(min(CHUNK, len(dataset.tokens)), BASE, np.uint64).cumprod()
    for ids in dataset.tokens.chunks():
        checksum = int(ids.astype(np.uint64) @ powers[: len(ids)])
        summary = summary.then(Summary(len(ids), checksum, int(ids.min()), int(ids.max())))
        advance(ids.nbytes)
    return summary
