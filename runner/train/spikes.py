"""Recognizing a step whose loss or gradient norm is far above those of recent steps."""

import statistics
from dataclasses import dataclass, field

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
