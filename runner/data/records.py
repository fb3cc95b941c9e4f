"""Where the records of a stream of tokens are, and what becomes of those that are too long."""

import functools
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset
from runner.data.sample import Sample
from runner.data.token_files import Span, Stream, TokenFiles, data_path
from runner.errors import InputError

Integers = NDArray[np.int64]

SMALL_LOSS = 0.02  # of the records, and of their tokens


class Records(NamedTuple):
    """One array element for each record."""

    span: Integers  # the number of the stream's span in which it begins
    start: Integers  # in that span's file
    length: Integers
    first_label: Integers  # the position of the first token that it is trained to predict

    def where(self, chosen: NDArray[np.bool_] | Integers) -> "Records":
        return Records(*(column[chosen] for column in self))


class WholeRecords(ABC):
    """Samples of the records that begin in `stream`. By default each document is a record."""

    def __init__(self, stream: Stream, data: DataConfig, files: TokenFiles) -> None:
        self.stream, self.files = stream, files
        self.length, self.long_records = data.seq_len, data.long_records

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abstractmethod
    def describe(self) -> str:
        """Its size, in words."""

    def why_empty(self) -> str:
        return (
            f"has no record to learn from: {self.losses() or 'no record begins in it'}; add "
            "data, or raise data.seq_len"
        )

    @property
    def longest(self) -> int:
        return int(self._records.length.max(initial=0))

    def loses_much(self) -> bool:
        """Records count as well as tokens, since each one that is cut loses its end token."""
        lengths, (too_long, _, lost) = self._records.length, self._overflow()
        return bool(too_long > SMALL_LOSS * len(lengths) or lost > SMALL_LOSS * lengths.sum())

    def losses(self) -> str | None:
        """What becomes of the records that are longer than a sample, if there are any."""
        lengths, (too_long, truncated, lost) = self._records.length, self._overflow()
        if not too_long:
            return None
        fate = "they are dropped"
        if self.long_records == "truncate":
            fate = "they are truncated"
            if dropped := too_long - truncated:
                fate = f"{truncated:,} are truncated, and {dropped:,} dropped as no label is left"
        return (
            f"{too_long:,} of {len(lengths):,} records are longer than "
            f"data.seq_len={self.length}, with up to {lengths.max():,} tokens. With "
            f"data.long_records={self.long_records} {fate}, which loses "
            f"{lost / lengths.sum():.1%} of the tokens"
        )

    def _overflow(self) -> tuple[int, int, int]:
        """How many records are too long, how many of those are truncated, and the tokens lost."""
        long = self._records.where(self._records.length > self.length)
        kept = self._kept(long)
        return len(long.length), len(kept.length), int(long.length.sum() - kept.length.sum())

    @functools.cached_property
    def _records(self) -> Records:
        spans = (self._records_in(*numbered) for numbered in enumerate(self.stream.spans))
        return Records(*np.concatenate([np.empty((len(Records._fields), 0), np.int64), *spans], 1))

    def _records_in(self, number: int, span: Span) -> Integers:
        if not isinstance(file := self.files.open(span.file), IndexedDataset):
            raise InputError(
                f"data.packing=records needs an index of documents, but {data_path(span.file)} "
                "holds bare token ids; use data.packing=stream"
            )
        edges = file.document_edges(span.start, span.stop)
        starts, first_labels = edges[:-1], file.next_outside_prompts(edges[:-1] + 1)
        numbers = np.full_like(starts, number)
        return np.stack([numbers, starts, np.diff(edges), first_labels - starts])

    def _kept(self, records: Records) -> Records:
        """The records that fit a sample, or do once they are truncated, and that have a label."""
        if self.long_records == "drop":
            records = records.where(records.length <= self.length)
        records = records._replace(length=records.length.clip(max=self.length))
        return records.where(records.first_label < records.length)
