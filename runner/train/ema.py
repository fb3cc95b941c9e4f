"""An exponential moving average of the weights, sharded like the optimizer state."""

import contextlib
from collections.abc import Iterator

import torch

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import part_of, read, weight_key
from runner.kernels.threads import all_threads
from runner.pipeline.model import Model
from runner.train.state import Snapshot, Stateful


class Ema(Stateful):
    """The averages are initialized from the model's current weights."""

    def __init__(self, model: Model, decay: float, warmup: bool) -> None:
        self.model, self.decay, self.warmup = model, decay, warmup
        self.averages = {shard: shard.value.clone() for shard in model.shards if shard.trainable}
        self.updates = 0

    def update(self) -> None:
        decay = self.decay
        if self.warmup:
            decay = min(decay, (1 + self.updates) / (10 + self.updates))
        if self.averages:
            weights = [shard.value for shard in self.averages]
            with all_threads():
                torch._foreach_lerp_(list(self.averages.values()), weights, 1 - decay)
        self.updates += 1

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Temporarily replace the weights with their averages. All ranks must enter it."""
        self._swap()
        yield  # after an error the run ends, and the other ranks would not join a swap back
        self._swap()

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["ema_updates"] = self.updates
        for shard, average in self.averages.items():
            if shard.counted:
                snapshot.tensors[f"ema/{shard.name}"] = part_of(shard, average)

    def read(self, checkpoint: Checkpoint, model: Model) -> None:
        """A parameter without a saved average starts from its saved weights."""
        for shard, average in self.averages.items():
            if shard.counted:
                read(checkpoint, weight_key(checkpoint, shard.name, "ema"), part_of(shard, average))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.updates = checkpoint.manifest.state["ema_updates"]
        self.model.broadcast({shard: [average] for shard, average in self.averages.items()})

    def _swap(self) -> None:
        with self.model.changing_weights():
            for shard, average in self.averages.items():
                self.averages[shard] = shard.value.clone()
                shard.value.copy_(average)
