"""`data.packing=records`: samples of whole records, which are isolated from each other.

On first use, `PackedRecords` reads the index, truncates or drops what is too long, shuffles the
rest and packs it. Tokens are read only for the sample that is asked for. With seq_len=6, the end
token E, and the records "a b E" and "c E", a sample is:

    tokens     a  b  E  c  E  E    the last one is padding
    labels     b  E  -  E  -  -    - is `IGNORE`, as are the tokens of a prompt
    documents  0  0  0  1  1  2
    positions  0  1  2  0  1  0
"""

import functools
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset
from runner.data.sample import IGNORE, Sample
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


class PackedRecords:
    """The records that begin in `stream`, packed into samples and padded with `pad`."""

    def __init__(
        self, stream: Stream, data: DataConfig, files: TokenFiles, pad: int, seed: int
    ) -> None:
        self.stream, self.files, self.pad, self.seed = stream, files, pad, seed
        self.length, self.long_records = data.seq_len, data.long_records

    def __len__(self) -> int:
        return len(self._samples[1]) - 1

    def __getitem__(self, index: int) -> Sample:
        records, edges = self._samples
        records = records.where(np.arange(edges[index], edges[index + 1]))
        tokens = np.full(self.length, self.pad, np.int64)
        labels = np.full(self.length, IGNORE, np.int64)
        starts = np.append(0, records.length.cumsum())  # the padding is isolated like a record
        for span, start, length, at in zip(*records[:3], starts, strict=False):
            file, stop = self.files.open(self.stream.spans[span].file), start + length
            ids = tokens[at : at + length]
            ids[:] = file.tokens.read(start, stop)
            labels[at : at + length - 1] = np.where(file.in_prompt(start, stop), IGNORE, ids)[1:]
        for span in set(records.span.tolist()):
            self.files.check_unchanged(self.stream.spans[span].file)
        documents = np.repeat(np.arange(len(starts)), np.diff(starts, append=self.length))
        positions = np.arange(self.length) - starts[documents]
        return {"tokens": tokens, "labels": labels, "documents": documents, "positions": positions}

    def describe(self) -> str:
        records = self._samples[0]
        tokens = int(records.length.sum())
        return (
            f"{len(records.length):,} records of {tokens:,} tokens in {len(self):,} samples, "
            f"which are {tokens / (len(self) * self.length):.1%} full"
        )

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

    @functools.cached_property
    def _samples(self) -> tuple[Records, Integers]:
        """The records in the samples' order, and the number of each sample's first record."""
        records = self._kept(self._records)
        # NumPy guarantees that this generator's output never changes.
        generator = np.random.RandomState(self.seed % 2**32)
        records = records.where(generator.permutation(len(records.length)))
        order, edges = pack(records.length, self.length)
        return records.where(order), edges


def pack(lengths: Integers, capacity: int) -> tuple[Integers, Integers]:
    """Returns an order of the records, and the edges at which it is cut into samples.

    Records are taken as they come, so that each sample is a random mix. When the next one doesn't
    fit, the longest later ones that do are moved forward. The time is linear in the records.
    """
    placed, edges = list[int](), [0]
    for sample in _fill_samples(lengths.tolist(), capacity):
        placed += sample
        edges.append(len(placed))
    # Records of equal length are interchangeable: the n-th to be placed is the n-th in `lengths`.
    narrow = np.min_scalar_type(capacity)  # NumPy sorts 16-bit keys by radix
    places, records = (np.argsort(np.asarray(x, narrow), kind="stable") for x in (placed, lengths))
    order = np.empty_like(lengths)
    order[places] = records
    return order, np.array(edges)


def _fill_samples(lengths: list[int], capacity: int) -> Iterator[list[int]]:
    """Yields the lengths of each sample's records."""
    unplaced = dict(Counter(lengths))
    available, moved_forward = sorted(unplaced), dict.fromkeys(unplaced, 0)
    sample, room = list[int](), capacity

    def place(length: int) -> None:
        nonlocal room
        sample.append(length)
        room -= length
        unplaced[length] -= 1
        if not unplaced[length]:
            available.remove(length)

    for length in lengths:
        if moved_forward[length]:
            moved_forward[length] -= 1
            continue
        if length > room:
            while fitting := bisect_right(available, room):
                moved_forward[available[fitting - 1]] += 1
                place(available[fitting - 1])
            yield sample
            sample, room = [], capacity
        place(length)
    if sample:
        yield sample
