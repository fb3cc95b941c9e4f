"""The learning rate, as a function of the samples consumed."""

import math
from dataclasses import dataclass

from runner.config import batches
from runner.config.batches import Progress
from runner.config.schedule import ScheduleConfig
from runner.config.schema import Config


@dataclass(frozen=True)
class Horizon:
    """Where warm-up and decay end, in samples. Saved, so that a new batch size can't move them."""

    warmup: int
    end: int

    @classmethod
    def of(cls, config: Config, progress: Progress) -> "Horizon":
        """The horizon that `config` asks for, in a run that has come as far as `progress`."""
        train, schedule = config.train, config.schedule

        def samples_at(step: int) -> int:
            if step <= progress.step:
                return min(batches.samples_after(train, step), progress.samples)
            return batches.samples_after(train, step - progress.step, progress.samples)

        last = schedule.horizon_steps or batches.last_step(train, progress.step, progress.samples)
        return cls(samples_at(schedule.warmup_steps), samples_at(last))


@dataclass(frozen=True)
class LrSchedule:
    peak: float
    config: ScheduleConfig
    horizon: Horizon

    @property
    def decay_start(self) -> int:
        if self.config.name != "wsd":
            return self.horizon.warmup
        return max(self.horizon.warmup, round(self.horizon.end * (1 - self.config.decay_share)))

    def __call__(self, samples: int) -> float:
        """The learning rate of the step that brings the samples consumed to `samples`."""
        if samples < self.horizon.warmup:
            return self.peak * samples / self.horizon.warmup
        if self.config.name == "constant" or samples <= self.decay_start:
            return self.peak
        floor = self.peak / 10 if self.config.min_lr is None else self.config.min_lr
        done = min(1, (samples - self.decay_start) / max(1, self.horizon.end - self.decay_start))
        left = (1 + math.cos(math.pi * done)) / 2 if self.config.name == "cosine" else 1 - done
        return floor + (self.peak - floor) * left
