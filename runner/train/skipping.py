"""The two things that skip a step: fp16's loss scaler, and the detector of spikes.

Every rank gives them the same global numbers, so all ranks decide alike without communicating.
"""

import statistics

from runner.checkpoint.finding import Checkpoint
from runner.config.schema import Config
from runner.config.training import LossScaleConfig
from runner.train.state import Snapshot, Stateful, has_changed

NO_SCALING = LossScaleConfig(initial=1, dynamic=False)
# A resume that changes one of these starts again from the initial scale.
SCALE_KEYS = "precision.name", "precision.loss_scale.initial", "precision.loss_scale.dynamic"

WINDOW = 128  # recent steps to compare a spike with
MIN_STEPS = 10  # fewer don't give a usable standard deviation
MAX_IN_A_ROW = 5  # a rise that lasts longer is a new level, as after a change of data


class LossScaler(Stateful):
    """Keeps fp16 gradients from underflowing, by Megatron-LM's rule. Otherwise the scale is 1."""

    def __init__(self, config: Config) -> None:
        self.config, precision = config, config.precision
        self.rule = precision.loss_scale if precision.name == "fp16" else NO_SCALING
        self.scale, self.clean_steps, self.overflows = self.rule.initial, 0, 0

    @property
    def can_fall(self) -> bool:
        return self.rule.dynamic and self.scale > self.rule.min

    def update(self, overflow: bool) -> None:
        if not self.rule.dynamic:
            return
        if overflow:
            self.clean_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= self.rule.hysteresis:
                self.scale = max(self.scale / 2, self.rule.min)
        else:
            self.clean_steps += 1
            if self.clean_steps >= self.rule.window:
                self.scale, self.clean_steps, self.overflows = self.scale * 2, 0, 0

    def save(self, snapshot: Snapshot) -> None:
        counts = {"clean_steps": self.clean_steps, "overflows": self.overflows}
        snapshot.values["scaler"] = {"scale": self.scale, **counts}

    def restore(self, checkpoint: Checkpoint) -> None:
        if not has_changed(checkpoint, self.config, *SCALE_KEYS):
            saved = checkpoint.manifest.state["scaler"]
            self.scale = saved["scale"]
            self.clean_steps, self.overflows = saved["clean_steps"], saved["overflows"]


class SpikeDetector(Stateful):
    """Recognizes a step whose loss or gradient norm is far above those of recent steps."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.losses, self.norms, self.in_a_row = list[float](), list[float](), 0

    def is_spike(self, loss: float, norm: float, deviations: float) -> bool:
        """Judge the next step. Only a step that isn't a spike joins the recent ones."""
        if _is_outlier(loss, self.losses, deviations) or _is_outlier(norm, self.norms, deviations):
            if self.in_a_row < MAX_IN_A_ROW:
                self.in_a_row += 1
                return True
            self.reset()
        self.losses, self.norms = [*self.losses, loss][-WINDOW:], [*self.norms, norm][-WINDOW:]
        self.in_a_row = 0
        return False

    def save(self, snapshot: Snapshot) -> None:
        recent = {"losses": self.losses, "norms": self.norms}
        snapshot.values["spikes"] = {**recent, "in_a_row": self.in_a_row}

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.manifest.state["spikes"]
        self.losses, self.norms, self.in_a_row = saved["losses"], saved["norms"], saved["in_a_row"]


def _is_outlier(value: float, recent: list[float], deviations: float) -> bool:
    if len(recent) < MIN_STEPS:
        return False
    return value > statistics.fmean(recent) + deviations * statistics.stdev(recent)
