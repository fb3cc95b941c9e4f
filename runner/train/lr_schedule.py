"""The learning rate, as a function of the tokens consumed."""

import math
from dataclasses import dataclass

from runner.config.batches import Progress
from runner.config.schema import Config
from runner.config.timeline import Timeline
from runner.config.training import ScheduleConfig


@dataclass(frozen=True)
class Horizon:
    """Where warm-up and decay end. Saved, so that a new batch size or length can't move them.

    Tokens are counted in samples of `seq_len`, the sequence length that the run started with. So
    at a constant sequence length, both values of `schedule.unit` give the same bits.
    """

    warmup: float
    end: float
    seq_len: int | None = None  # None: every sample counts as one, whatever its length

    @classmethod
    def of(cls, config: Config, progress: Progress, seq_len: int | None = None) -> "Horizon":
        """The horizon that `config` asks for, in a run that has come as far as `progress`."""
        timeline, schedule = Timeline(config), config.schedule
        seq_len = (seq_len or config.data.seq_len) if schedule.unit == "tokens" else None
        position = cls(0, 0, seq_len).position

        def position_at(step: int) -> float:
            if step <= progress.step:
                return min(position(timeline.after(Progress(), step)), position(progress))
            return position(timeline.after(progress, step - progress.step))

        last = schedule.horizon_steps or timeline.last_step(progress)
        return cls(position_at(schedule.warmup_steps), position_at(last), seq_len)

    def position(self, progress: Progress) -> float:
        """How far `progress` is, in the unit of `warmup` and `end`."""
        return progress.nominal_tokens / self.seq_len if self.seq_len else progress.samples


@dataclass(frozen=True)
class LrSchedule:
    peak: float
    config: ScheduleConfig
    horizon: Horizon

    @property
    def decay_start(self) -> float:
        if self.config.name != "wsd":
            return self.horizon.warmup
        return max(self.horizon.warmup, round(self.horizon.end * (1 - self.config.decay_share)))

    def at(self, progress: Progress) -> float:
        """The learning rate of the step that brings the counters to `progress`."""
        samples = self.horizon.position(progress)
        if samples < self.horizon.warmup:
            return self.peak * samples / self.horizon.warmup
        if self.config.name == "constant" or samples <= self.decay_start:
            return self.peak
        floor = self.peak / 10 if self.config.min_lr is None else self.config.min_lr
        done = min(1, (samples - self.decay_start) / max(1, self.horizon.end - self.decay_start))
        left = (1 + math.cos(math.pi * done)) / 2 if self.config.name == "cosine" else 1 - done
        return floor + (self.peak - floor) * left

    def decays_at(self, progress: Progress) -> bool:
        """Whether that step is part of the decay, or after it."""
        return self.horizon.position(progress) > self.decay_start
