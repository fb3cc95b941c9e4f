"""The course of a run: its phases, its batches and its end, as functions of its counters."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from runner.config.batches import Progress, batch_size, batch_sizes
from runner.config.schema import Config

# The keys that give a run's length. `job/length.py` converts the last two to samples or tokens.
LENGTHS = (
    "train.steps",
    "train.samples",
    "train.tokens",
    "train.epochs",
    "train.tokens_per_parameter",
)


def phase_configs(config: Config) -> list[Config]:
    """For the run's start and each of `data.phases`, a config without phases that trains alike."""
    if not config.data.phases:
        return [config]
    data, train = config.data.model_copy(update={"phases": []}), config.train
    configs = [config.model_copy(update={"data": data})]
    for phase in config.data.phases:
        changes = phase.model_dump(include={"weights", "seq_len"}, exclude_none=True)
        data = data.model_copy(update=changes)
        if phase.global_batch is not None:
            train = train.model_copy(update={"global_batch": phase.global_batch, "rampup": None})
        configs.append(config.model_copy(update={"data": data, "train": train}))
    return configs


def seq_lens(config: Config) -> set[int]:
    """Every sequence length that the run trains on."""
    return {phase.data.seq_len for phase in phase_configs(config)}


def has_known_length(config: Config) -> bool:
    """False for a length in epochs or tokens per parameter, until the job is prepared."""
    return bool(config.train.steps or config.train.samples or config.train.tokens)


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps with one phase and one batch size."""

    start: Progress
    phase: int
    batch_size: int
    seq_len: int
    steps: int | None = None  # the last stretch has no end

    def after(self, steps: int) -> Progress:
        samples = steps * self.batch_size
        return replace(
            self.start,
            step=self.start.step + steps,
            samples=self.start.samples + samples,
            nominal_tokens=self.start.nominal_tokens + samples * self.seq_len,
            phase=self.phase if steps else self.start.phase,
        )


class Timeline:
    """Answers are seen from a `Progress`, as earlier launches may have had other batch sizes."""

    def __init__(self, config: Config) -> None:
        train = config.train
        assert has_known_length(config), "`prepare_job` converts the other kinds of length"
        self.phases = phase_configs(config)
        self._counter = "step" if train.steps else "samples" if train.samples else "nominal_tokens"
        self._length = train.steps or train.samples or train.tokens or 0
        # As decimals, since 0.07 × 100 is above 7 in floating point.
        self._starts = [math.ceil(Fraction(str(p.at)) * self._length) for p in config.data.phases]

    def phase_at(self, progress: Progress) -> int:
        """The next step's phase. A phase that has begun goes on, even if the run is extended."""
        return max(progress.phase, sum(start <= self._done(progress) for start in self._starts))

    def config_at(self, progress: Progress) -> Config:
        """The next step's entry of `phase_configs`."""
        return self.phases[self.phase_at(progress)]

    def count_step(self, progress: Progress, samples: int, tokens: int) -> None:
        """Add a step to `progress`."""
        progress.phase = self.phase_at(progress)
        progress.step += 1
        progress.samples += samples
        progress.tokens += tokens
        progress.nominal_tokens += samples * self.phases[progress.phase].data.seq_len

    def after(self, progress: Progress, steps: int) -> Progress:
        """The counters after `steps` more steps."""
        goal = progress.step + max(steps, 0)
        for stretch in self._stretches(progress):
            left = goal - stretch.start.step
            if stretch.steps is None or left <= stretch.steps:
                break
        return stretch.after(left)

    def end(self, progress: Progress) -> Progress:
        """The counters after the first step that reaches the run's length."""
        for stretch in self._stretches(progress):
            left = self._steps_until(self._length, stretch)
            if stretch.steps is None or left <= stretch.steps:
                break
        return stretch.after(left)

    def last_step(self, progress: Progress) -> int:
        return self._length if self._counter == "step" else self.end(progress).step

    def phase_starts(self, progress: Progress) -> dict[int, Progress]:
        """The counters before the first step of each phase that has steps left, by its number."""
        last, starts = self.last_step(progress), dict[int, Progress]()
        for stretch in self._stretches(progress):
            if stretch.start.step < last or not starts:
                starts.setdefault(stretch.phase, stretch.start)
        return starts

    def batch_ranges(self, progress: Progress) -> Iterator[range]:
        """The positions of each global batch's samples from `progress` on, without end."""
        return (batch for stretch in list(self._stretches(progress)) for batch in _batches(stretch))

    def _stretches(self, progress: Progress) -> Iterator[Stretch]:
        progress = replace(progress)  # a copy, as the trainer changes its own
        while True:
            phase = self.phase_at(progress)
            train, seq_len = self.phases[phase].train, self.phases[phase].data.seq_len
            stretch = Stretch(progress, phase, batch_size(train, progress.samples), seq_len)
            limits = [self._steps_until(start, stretch) for start in self._starts[phase:]]
            if train.rampup and stretch.batch_size < train.global_batch:
                sizes = batch_sizes(train)
                share = Fraction(sizes.index(stretch.batch_size) + 1, len(sizes) - 1)
                samples = share * train.rampup[2] - progress.samples
                limits.append(math.ceil(samples / stretch.batch_size))
            yield replace(stretch, steps=min(limits, default=None))
            if not limits:
                return
            progress = stretch.after(min(limits))

    def _done(self, progress: Progress) -> int:
        """How far the run has come, in the unit of its length."""
        return int(getattr(progress, self._counter))

    def _steps_until(self, goal: int, stretch: Stretch) -> int:
        done = self._done(stretch.start)
        return max(0, -(-(goal - done) // (self._done(stretch.after(1)) - done)))


def _batches(stretch: Stretch) -> Iterator[range]:
    start, size = stretch.start.samples, stretch.batch_size
    for step in itertools.islice(itertools.count(), stretch.steps):
        yield range(start + step * size, start + (step + 1) * size)
