"""The token files that a run has open, and the check that they stay as they were at its start.

Ranges of token files, read as one stream of tokens.
"""

import functools
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from runner.data.preprocessing.cache import stamp_of, summary_of
from runner.data.preprocessing.corpus import Source
from runner.data.raw_tokens import TokenFile, data_path, open_tokens
from runner.errors import RunError


class Span(NamedTuple):
    file: TokenFile
    start: int
    stop: int


class Stream:
    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = [span for span in spans if span.start < span.stop]
        self.starts = [0, *accumulate(span.stop - span.start for span in self.spans)]

    def __len__(self) -> int:
        return self.starts[-1]

    def between(self, start: int, stop: int) -> Iterator[Span]:
        """Where the stream's tokens from `start` to `stop` lie."""
        number = bisect_right(self.starts, start) - 1
        while start < stop:
            span, end = self.spans[number], min(stop, self.starts[number + 1])
            shift = span.start - self.starts[number]
            yield Span(span.file, start + shift, end + shift)
            start, number = end, number + 1

    def split(self, shares: Sequence[float]) -> list["Stream"]:
        sums = [Fraction(0), *accumulate(map(Fraction, shares))]
        edges = [round(len(self) * part / sums[-1]) for part in sums]
        return [Stream(self.between(start, stop)) for start, stop in pairwise(edges)]


MAX_OPEN = 128  # token files, of up to three descriptors each
MAX_REREAD = 256 << 20  # bytes


class TokenFiles:
    def __init__(self, sources: Iterable[Source]) -> None:
        self.open = functools.lru_cache(MAX_OPEN)(open_tokens)
        self.known = {
            file: (summary, source.stamps[file])
            for source in sources
            for file, summary in source.parts
        }

    def check_unchanged(self, file: TokenFile) -> None:
        """Call this after reading from `file`. It takes one `fstat` for each of its descriptors.

        `touch` and `chmod` change a stamp too, so a small file is then read through again. That
        would stall every rank on a large one, which goes by its size and modification time.
        """
        dataset, (summary, then) = self.open(file), self.known[file]
        now = stamp_of(os.fstat(part.descriptor) for part in dataset.files)
        if now == then:
            return
        sizes, modified = slice(0, None, 3), slice(1, None, 3)
        if now[sizes] != then[sizes]:
            is_same = False
        elif sum(now[sizes]) <= MAX_REREAD:
            is_same = summary_of(dataset, lambda _: None) == summary
        else:
            is_same = now[modified] == then[modified]
        if not is_same:
            raise RunError(
                f"{data_path(file)} was changed while the run was reading it; restore it, and "
                "resume from the last checkpoint"
            )
        self.known[file] = summary, now
