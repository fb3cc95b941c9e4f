"""The loss scale, which keeps fp16 gradients from underflowing."""

from dataclasses import dataclass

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
