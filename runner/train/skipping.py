"""Recognizing a step whose loss or gradient norm is far above those of recent steps.

The loss scale, which keeps fp16 gradients from underflowing.
"""

import statistics
from dataclasses import dataclass, field

from runner.config.training import LossScaleConfig, PrecisionConfig

NO_SCALING = LossScaleConfig(initial=1, dynamic=False)


@dataclass
class LossScaler:
    """Follows Megatron-LM's rule. Every rank updates it from the same global overflow flag."""

    config: LossScaleConfig
    scale: float
    clean_steps: int = 0
    overflows: int = 0

    @classmethod
    def of(cls, precision: PrecisionConfig) -> "LossScaler":
        config = precision.loss_scale if precision.name == "fp16" else NO_SCALING
        return cls(config, config.initial)

    @property
    def can_fall(self) -> bool:
        return self.config.dynamic and self.scale > self.config.min

    def update(self, overflow: bool) -> None:
        if not self.config.dynamic:
            return
        if overflow:
            self.clean_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= self.config.hysteresis:
                self.scale = max(self.scale / 2, self.config.min)
        else:
            self.clean_steps += 1
            if self.clean_steps >= self.config.window:
                self.scale, self.clean_steps, self.overflows = self.scale * 2, 0, 0


WINDOW = 128  # recent steps to compare with
MIN_STEPS = 10  # fewer don't give a usable standard deviation
MAX_IN_A_ROW = 5  # a rise that lasts longer is a new level, as after a change of data


@dataclass
class SpikeDetector:
    """All ranks give it the same global numbers, so they decide alike. Its fields are saved."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    in_a_row: int = 0

    def is_spike(self, loss: float, norm: float, deviations: float) -> bool:
        """Judge the next step. Only a step that isn't a spike joins the recent ones."""
        if _is_outlier(loss, self.losses, deviations) or _is_outlier(norm, self.norms, deviations):
            if self.in_a_row < MAX_IN_A_ROW:
                self.in_a_row += 1
                return True
            self.losses, self.norms = [], []
        self.losses, self.norms = [*self.losses, loss][-WINDOW:], [*self.norms, norm][-WINDOW:]
        self.in_a_row = 0
        return False


def _is_outlier(value: float, recent: list[float], deviations: float) -> bool:
    if len(recent) < MIN_STEPS:
        return False
    return value > statistics.fmean(recent) + deviations * statistics.stdev(recent)
