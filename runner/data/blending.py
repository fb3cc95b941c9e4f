"""The order of the training samples: skipped, blended and shuffled, with no index on disk.

Any sample is found from its position in the run, in constant time and memory:

    position     0, 1, 2, ... as the batches consume them
    number       the position, past the ranges of `data.skip` (`sample_numbers`)
    source       by the weights of the `Mixture` in force at that number (`Blend`)
    index        that source's next place in its shuffled order (`shuffled_index`)

With weights [3, 1], numbers 0 to 3 are the first three samples of one source and the first of the
other. A phase or a resume with other weights begins a new `Mixture`, and each source keeps its
place. If the sequence length changes, the order is one of blocks of tokens, which hold a whole
number of samples of every length. So all lengths read the same shuffled stream of tokens.
"""

import hashlib
import logging
import math
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from runner.config.schema import Config
from runner.config.timeline import Progress, Timeline, seq_lens
from runner.data.preprocessing.corpus import Corpus
from runner.data.sample import Dataset, Sample
from runner.errors import InputError

log = logging.getLogger(__name__)

ROUNDS = 4  # of the shuffle's Feistel network

Ranges = Iterable[Sequence[int]]  # each is a start and a stop, in sample numbers


class Mixture(NamedTuple):
    """How samples are drawn from sample number `start` on. Checkpoints store these."""

    start: int
    weights: list[float] | None  # None: the sources are joined and shuffled as one
    seq_len: int | None = None  # None: `data.seq_len`


def plan_mixtures(
    config: Config, corpus: Corpus, consumed: Progress, earlier: Sequence[Mixture] = ()
) -> list[Mixture]:
    """The `earlier` mixtures up to the `consumed` samples, and those of `config` from there on."""
    data, timeline = config.data, Timeline(config)
    # Joined sources can't be told apart later, so a run whose phases have weights never joins them.
    weighs = any(phase.weights for phase in data.phases)
    sizes = [float(source.summary.tokens) for source in corpus.sources] if weighs else None
    mixtures = [each for each in earlier if each.start < next_number(consumed.samples, data.skip)]
    for number, progress in timeline.phase_starts(consumed).items():
        now = timeline.phases[number].data
        weights = (now.weights or sizes) if len(data.paths) > 1 else [1.0]
        seq_len = None if now.seq_len == data.seq_len else now.seq_len
        last = mixtures[-1] if mixtures else None
        if last and _shares(last.weights) == _shares(weights) and last.seq_len == seq_len:
            continue
        if last and (weights is None) != (last.weights is None):
            log.warning(
                "without data.weights, several paths are shuffled as one, so after this change "
                "the run may repeat samples that it has seen"
            )
        mixtures.append(Mixture(next_number(progress.samples, data.skip), weights, seq_len))
    return mixtures


class TrainingSet:
    """The run's samples by their number, without end.

    `parts_of(seq_len)` gives each source's samples of that length, and last those of all joined.
    """

    def __init__(
        self,
        parts_of: Callable[[int], Sequence[Dataset]],
        mixtures: Sequence[Mixture],
        config: Config,
    ) -> None:
        self.starts = [mixture.start for mixture in mixtures]
        self.lengths = [mixture.seq_len or config.data.seq_len for mixture in mixtures]
        self.parts = {length: parts_of(length) for length in {config.data.seq_len, *self.lengths}}
        self.blends = [Blend(mixture.weights) if mixture.weights else None for mixture in mixtures]
        # The tokens that are shuffled as one, if the run has several sequence lengths.
        self.block = math.lcm(*lengths) if len(lengths := seq_lens(config)) > 1 else 0
        sources = len(self.parts[config.data.seq_len]) - 1
        self.seeds = [config.data_seed + (number << 64) for number in (*range(sources), 0)]
        self.positions_at_start = [[0] * (sources + 1)]
        for mixture, (old, new) in enumerate(pairwise(self.lengths)):
            places = self._positions(mixture, self.starts[mixture + 1])
            if old != new:
                parts = zip(places, self.parts[old], self.parts[new], strict=True)
                places = [_same_place(place, len(a), old, len(b), new) for place, a, b in parts]
            self.positions_at_start.append(places)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> Sample:
        mixture = bisect_right(self.starts, index) - 1
        source, position = -1, index - self.starts[mixture]
        if (blend := self.blends[mixture]) is not None:
            source, position = blend.locate(position)
            if source >= len(self.seeds) - 1:
                raise InputError("this sample came from a path that is no longer in data.path")
        position += self.positions_at_start[mixture][source]
        part = self.parts[self.lengths[mixture]][source]
        per_block = max(1, self.block // self.lengths[mixture])
        return part[_shuffled_in_blocks(position, len(part), per_block, self.seeds[source])]

    def epochs(self, part: int, samples: int) -> float:
        """How often the first `samples` read that part."""
        mixture = max(bisect_right(self.starts, samples - 1) - 1, 0)
        size = len(self.parts[self.lengths[mixture]][part])
        return self._positions(mixture, samples)[part] / size

    def _positions(self, mixture: int, number: int) -> list[int]:
        """Each part's position in its order, when `mixture` has come to sample `number`."""
        positions, count = list(self.positions_at_start[mixture]), number - self.starts[mixture]
        if (blend := self.blends[mixture]) is None:
            positions[-1] += count
        else:
            for source, drawn in enumerate(blend.counts(count)[: len(positions) - 1]):
                positions[source] += drawn
        return positions


class Blend:
    """Maps a sample's index to a source, so that every prefix matches the weights.

    It is a balanced tree, in which each node divides the samples between two halves of the sources.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self.half = len(weights) // 2
        if self.half:
            first, second = weights[: self.half], weights[self.half :]
            self.share = Fraction(sum(map(Fraction, first)), sum(map(Fraction, weights)) or 1)
            self.first, self.second = Blend(first), Blend(second)

    def locate(self, index: int) -> tuple[int, int]:
        """The source of sample `index`, and how many of the earlier samples are that source's."""
        if not self.half:
            return 0, index
        before = round(index * self.share)
        if round((index + 1) * self.share) > before:
            return self.first.locate(before)
        source, position = self.second.locate(index - before)
        return self.half + source, position

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` come from each source."""
        if not self.half:
            return [samples]
        first = round(samples * self.share)
        return self.first.counts(first) + self.second.counts(samples - first)


def shuffled_index(position: int, size: int, seed: int) -> int:
    """Where `position` lands when `size` items are read over and over, reshuffled on each pass."""
    epoch, index = divmod(position, size)
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    while True:  # a Feistel network permutes 2 × `half` bits; walk its cycle until inside `size`
        left, right = divmod(index, 1 << half)
        for turn in range(ROUNDS):
            digest = hashlib.blake2b(b"%d %d %d %d" % (seed, epoch, turn, right), digest_size=8)
            left, right = right, left ^ int.from_bytes(digest.digest(), "little") % (1 << half)
        if (index := left << half | right) < size:
            return index


def sample_numbers(positions: Iterable[int], skip: Ranges) -> list[int]:
    """The samples that are read at `positions`."""
    numbers = list(positions)
    for start, stop in merged(skip):
        numbers = [number + stop - start if number >= start else number for number in numbers]
    return numbers


def next_number(consumed: int, skip: Ranges) -> int:
    """The number after that of the last sample consumed."""
    return sample_numbers([consumed - 1], skip)[0] + 1


def merged(ranges: Ranges) -> list[tuple[int, int]]:
    """The same samples as the fewest ranges, in order."""
    result: list[tuple[int, int]] = []
    for start, stop in sorted(map(tuple, ranges)):
        if result and start <= result[-1][1]:
            start, stop = result[-1][0], max(stop, result.pop()[1])
        result.append((start, stop))
    return result


def skip_problems(saved: Ranges, now: Ranges, consumed: int) -> Iterator[str]:
    """Yields a message if `now` would have given other samples at the `consumed` positions."""
    saved, now = merged(saved), merged(now)
    reached = next_number(consumed, saved)
    before, after = ([r for r in ranges if r[0] < reached] for ranges in (saved, now))
    if before != after:
        spelled = ",".join(f"[{start},{stop}]" for start, stop in before)
        yield (
            f"data.skip has changed for samples below {reached}, which this checkpoint has passed, "
            f"so others would be repeated or missed. Below that it must stay [{spelled}]; to leave "
            "out earlier samples, resume from an earlier checkpoint with checkpoint.branch"
        )


def _shuffled_in_blocks(position: int, size: int, per_block: int, seed: int) -> int:
    """The sample at `position`. Those after the last whole block come at each epoch's end."""
    epoch, index = divmod(position, size)
    blocks, (block, offset) = size // per_block, divmod(index, per_block)
    if block == blocks:
        return index
    return shuffled_index(epoch * blocks + block, blocks, seed) * per_block + offset


def _same_place(position: int, size: int, length: int, new_size: int, new_length: int) -> int:
    """The first position, among samples of `new_length`, that has no token before `position`."""
    epoch, index = divmod(position, size or 1)
    return epoch * new_size + min(-(-index * length // new_length), new_size)


def _shares(weights: Sequence[float] | None) -> list[Fraction]:
    return [Fraction(weight) / sum(map(Fraction, weights or ())) for weight in weights or ()]
