"""The course of a run: its phases, its batch sizes and its end.

A `Progress` is a point in a run, and `Timeline` computes later points from it without training.
Each entry of `data.phases` begins a phase, which trains like an ordinary config without phases
(`phase_configs`), so most code handles a phase as a config and knows nothing of the list.

With train.steps=8, train.global_batch=4 and data.phases=[{at: 0.5, global_batch: 16}]:

    timeline.after(Progress(), 5)       Progress(step=5, samples=32, ..., phase=1)
    timeline.phase_starts(Progress())   {0: Progress(step=0, ...), 1: Progress(step=4, ...)}
    timeline.batch_ranges(Progress())   range(0, 4), ..., range(12, 16), range(16, 32), ...
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from runner.config.batches import batch_size, batch_sizes
from runner.config.schema import Config

# The keys that give a run's length. `prepare_job` converts the last two to samples or tokens.
LENGTHS = (
    "train.steps",
    "train.samples",
    "train.tokens",
    "train.epochs",
    "train.tokens_per_parameter",
)


@dataclass(frozen=True)
class Progress:
    """A point in a run. It determines the batch size, the learning rate and the data's position."""

    step: int = 0
    samples: int = 0
    # Each sample counts as its phase's `seq_len`. A provider's samples may have other lengths, so
    # unlike the `tokens` metric this is known in advance.
    nominal_tokens: int = 0
    phase: int = 0  # of the last step: 0, or n for the n-th of `data.phases`


class Timeline:
    """Each answer starts from a `Progress`, as earlier launches may have had other batch sizes."""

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

    def after_step(self, progress: Progress, samples: int) -> Progress:
        """The point after one step on `samples` samples."""
        return self._advance(progress, 1, samples)

    def after(self, progress: Progress, steps: int) -> Progress:
        """The point after `steps` more steps."""
        goal = progress.step + steps
        while progress.step < goal:
            progress = self._jump(progress, goal - progress.step)
        return progress

    def end(self, progress: Progress) -> Progress:
        """The point after the first step that reaches the run's length."""
        while steps := self._steps_until(self._length, progress):
            progress = self._jump(progress, steps)
        return progress

    def last_step(self, progress: Progress) -> int:
        return self._length if self._counter == "step" else self.end(progress).step

    def phase_starts(self, progress: Progress) -> dict[int, Progress]:
        """The point before the first step of each phase that has steps left, by its number."""
        last, starts = self.last_step(progress), {self.phase_at(progress): progress}
        while progress.step < last:
            starts.setdefault(self.phase_at(progress), progress)
            progress = self._jump(progress, last - progress.step)
        return starts

    def batch_ranges(self, progress: Progress) -> Iterator[range]:
        """The positions of each global batch's samples from `progress` on, without end."""
        while True:
            start, progress = progress, self.after_step(progress, self._batch_size(progress))
            yield range(start.samples, progress.samples)

    def _jump(self, progress: Progress, steps: int) -> Progress:
        """Take up to `steps` steps at once, but stop where the phase or the batch size changes."""
        phase, size = self.phase_at(progress), self._batch_size(progress)
        limits = [self._steps_until(start, progress) for start in self._starts[phase:]]
        train = self.phases[phase].train
        if train.rampup and size < train.global_batch:
            sizes = batch_sizes(train)
            grows_at = Fraction(sizes.index(size) + 1, len(sizes) - 1) * train.rampup[2]
            limits.append(math.ceil((grows_at - progress.samples) / size))
        return self._advance(progress, min([steps, *limits]), size)

    def _advance(self, progress: Progress, steps: int, size: int) -> Progress:
        phase = self.phase_at(progress)
        return Progress(
            step=progress.step + steps,
            samples=progress.samples + steps * size,
            nominal_tokens=progress.nominal_tokens + steps * size * self.phases[phase].data.seq_len,
            phase=phase,
        )

    def _batch_size(self, progress: Progress) -> int:
        return batch_size(self.config_at(progress).train, progress.samples)

    def _done(self, progress: Progress) -> int:
        """How far the run has come, in the unit of its length."""
        return int(getattr(progress, self._counter))

    def _steps_until(self, goal: int, progress: Progress) -> int:
        """How many steps like the next one it takes for `_done` to reach `goal`."""
        done = self._done(progress)
        per_step = self._done(self.after_step(progress, self._batch_size(progress))) - done
        return max(0, -(-(goal - done) // per_step))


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
