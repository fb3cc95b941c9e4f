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

import numpy as np

from runner.config.data import DataConfig
from runner.data.records import Integers, Records, WholeRecords
from runner.data.sample import IGNORE, Sample
from runner.data.token_files import Stream, TokenFiles


class PackedRecords(WholeRecords):
    """The records that begin in `stream`, packed into samples and padded with `pad`."""

    def __init__(
        self, stream: Stream, data: DataConfig, files: TokenFiles, pad: int, seed: int
    ) -> None:
        super().__init__(stream, data, files)
        self.pad, self.seed = pad, seed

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
