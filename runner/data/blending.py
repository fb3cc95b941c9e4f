"""Drawing samples from several sources by weight, with weights that may change at a resume."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from runner.config.data import DataConfig
from runner.data.sample import Dataset, Sample
from runner.errors import InputError

log = logging.getLogger(__name__)


class BlendPhase(NamedTuple):
    """The weights from sample number `start` on. Checkpoints store these."""

    start: int
    weights: list[float] | None  # None: the sources are joined and shuffled as one


class Blend:
    """Whose turn each sample is. Of any first n samples, each source has about its exact share.

    It is a balanced tree, in which each node divides the samples between two halves of the sources.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self.half = len(weights) // 2
        if self.half:
            first, second = weights[: self.half], weights[self.half :]
            self.share = Fraction(sum(map(Fraction, first)), sum(map(Fraction, weights)))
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


class PhasedBlend:
    """Blends `sources` by each phase's weights. A source keeps its position between phases."""

    def __init__(
        self, sources: Sequence[Dataset], joined: Dataset, phases: Sequence[BlendPhase]
    ) -> None:
        self.sources, self.joined = sources, joined
        self.starts = [phase.start for phase in phases]
        self.blends = [Blend(phase.weights) if phase.weights else None for phase in phases]
        self.drawn_at_start = [self.drawn(start) for start in self.starts]

    def __len__(self) -> int:
        return len(self.joined)

    def __getitem__(self, index: int) -> Sample:
        phase = bisect_right(self.starts, index) - 1
        index -= self.starts[phase]
        drawn, joined_drawn = self.drawn_at_start[phase]
        if (blend := self.blends[phase]) is None:
            return self.joined[joined_drawn + index]
        source, position = blend.locate(index)
        if source >= len(self.sources):
            raise InputError("this sample came from a path that is no longer in data.path")
        return self.sources[source][drawn[source] + position]

    def drawn(self, samples: int) -> tuple[list[int], int]:
        """How many of the first `samples` come from each source, and how many from `joined`."""
        drawn, joined_drawn = [0] * len(self.sources), 0
        stops = [*self.starts[1:], samples]
        for start, stop, blend in zip(self.starts, stops, self.blends, strict=True):
            length = max(min(stop, samples) - start, 0)
            if blend is None:
                joined_drawn += length
            else:
                for source, count in enumerate(blend.counts(length)[: len(drawn)]):
                    drawn[source] += count
        return drawn, joined_drawn


def with_current_weights(
    earlier: Sequence[BlendPhase], data: DataConfig, start: int
) -> list[BlendPhase]:
    """The `earlier` phases up to sample `start`, and `data.weights` from there on."""
    weights = data.weights if len(data.paths) > 1 else [1.0]
    phases = [phase for phase in earlier if phase.start < start]
    if phases and _shares(phases[-1].weights) == _shares(weights):
        return phases
    if phases and None in (weights, phases[-1].weights):
        log.warning(
            "without data.weights, several paths are shuffled as one, so after this change the "
            "run may repeat samples that it has seen"
        )
    return [*phases, BlendPhase(start, weights)]


def _shares(weights: Sequence[float] | None) -> list[Fraction]:
    return [Fraction(weight) / sum(map(Fraction, weights or ())) for weight in weights or ()]
