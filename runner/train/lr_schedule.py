"""The learning rate, as a function of the tokens consumed.

The config gives the ends of warm-up and decay in steps. They are converted to positions in the
data when a run starts, and saved, so that a resume with another batch size or length doesn't move
them. Only a change to `schedule.warmup_steps` or `schedule.horizon_steps` does.

A position counts tokens in samples of the sequence length that the run started with. So at a
constant sequence length, both values of `schedule.unit` give the same bits.
"""

import copy
import logging
import math

from runner.checkpoint.finding import Checkpoint
from runner.config.schema import Config
from runner.config.timeline import LENGTHS, Progress, Timeline
from runner.train.state import Snapshot, Stateful, has_changed, saved_progress

log = logging.getLogger(__name__)


class LrSchedule(Stateful):
    def __init__(self, config: Config) -> None:
        self.config, self.timeline = config, Timeline(config)
        self._plan(Progress(), config.data.seq_len)

    def at(self, progress: Progress) -> float:
        """The learning rate of the step that ends at `progress`."""
        schedule, peak = self.config.schedule, self.config.optim.lr
        position, start = self._position(progress), self._decay_start
        if position < self.warmup:
            return peak * position / self.warmup
        if schedule.name == "constant" or position <= start:
            return peak
        floor = peak / 10 if schedule.min_lr is None else schedule.min_lr
        done = min(1, (position - start) / max(1, self.end - start))
        left = (1 + math.cos(math.pi * done)) / 2 if schedule.name == "cosine" else 1 - done
        return floor + (peak - floor) * left

    def next_rate(self, progress: Progress) -> float:
        return self.at(self.timeline.after(progress, 1))

    def starts_to_decay_after(self, progress: Progress) -> bool:
        following = self.timeline.after(progress, 1)
        return self._position(progress) <= self._decay_start < self._position(following)

    def set_horizon(self, warmup: float, end: float, seq_len: int | None) -> None:
        """The positions at which warm-up and decay end. Without `seq_len` they count samples."""
        self.warmup, self.end, self.seq_len = warmup, end, seq_len

    def save(self, snapshot: Snapshot) -> None:
        horizon = {"warmup": self.warmup, "end": self.end, "seq_len": self.seq_len}
        snapshot.values |= {"horizon": horizon, "next_rate": self.next_rate(snapshot.progress)}

    def restore(self, checkpoint: Checkpoint) -> None:
        config, manifest = self.config, checkpoint.manifest
        progress, saved = saved_progress(checkpoint, config), manifest.state["horizon"]
        self._plan(progress, saved["seq_len"] or manifest.config["data.seq_len"])
        if not has_changed(checkpoint, config, "schedule.warmup_steps"):
            self.warmup = saved["warmup"]
        if_moved = copy.copy(self)
        asks_to_move = has_changed(checkpoint, config, "schedule.horizon_steps")
        if not (asks_to_move and config.schedule.horizon_steps):
            self.end = saved["end"]

        rates = manifest.state["next_rate"], self.next_rate(progress)
        if rates[0] != rates[1] or has_changed(checkpoint, config, *LENGTHS):
            log.info("the next step's learning rate was to be %.4g, and is now %.4g", *rates)
        if self.end != if_moved.end and config.schedule.name != "constant":
            log.info(
                "the schedule keeps its saved horizon of %d %s; schedule.horizon_steps=%d would "
                "move it to the end of the run, and make the next learning rate %.4g",
                round(self.end * (self.seq_len or 1)),
                config.schedule.unit,
                self.timeline.last_step(progress),
                if_moved.next_rate(progress),
            )

    def _plan(self, progress: Progress, first_seq_len: int) -> None:
        """Set the horizon that the config asks for, in a run that is at `progress`."""
        timeline, schedule = self.timeline, self.config.schedule
        self.seq_len = first_seq_len if schedule.unit == "tokens" else None

        def position_at(step: int) -> float:
            if step > progress.step:
                return self._position(timeline.after(progress, step - progress.step))
            return min(self._position(timeline.after(Progress(), step)), self._position(progress))

        self.warmup = position_at(schedule.warmup_steps)
        self.end = position_at(schedule.horizon_steps or timeline.last_step(progress))

    def _position(self, progress: Progress) -> float:
        return progress.nominal_tokens / self.seq_len if self.seq_len else progress.samples

    @property
    def _decay_start(self) -> float:
        schedule = self.config.schedule
        if schedule.name != "wsd":
            return self.warmup
        return max(self.warmup, round(self.end * (1 - schedule.decay_share)))
