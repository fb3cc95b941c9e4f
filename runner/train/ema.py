"""An exponential moving average of the weights, sharded like the optimizer state."""

import torch

from runner.checkpoint.finding import Checkpoint
from runner.kernels.threads import all_threads
from runner.pipeline.model import Model
from runner.train.state import Snapshot
from runner.train.weight_copy import WeightCopy


class Ema(WeightCopy):
    def __init__(self, model: Model, decay: float, warmup: bool) -> None:
        super().__init__("ema", model, model.trainable)
        self.decay, self.warmup = decay, warmup
        self.updates = 0

    def update(self) -> None:
        decay = self.decay
        if self.warmup:
            decay = min(decay, (1 + self.updates) / (10 + self.updates))
        if self.tensors:
            weights = [shard.value for shard in self.tensors]
            with all_threads():
                torch._foreach_lerp_(list(self.tensors.values()), weights, 1 - decay)
        self.updates += 1

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["ema_updates"] = self.updates
        super().save(snapshot)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.updates = checkpoint.manifest.state["ema_updates"]
        super().restore(checkpoint)
