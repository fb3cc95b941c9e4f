"""Ranges of token files, read as one stream of tokens."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from runner.data.raw_tokens import TokenFile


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
