"""A second set of values for some weights, which is sharded like them and can stand in for them.

The EMA is one, and so is the reference model of DPO and GRPO. Such a model needs no layers of its
own: under LoRA its copy holds only the adapters, and the base is shared.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import part_of, read, weight_key
from runner.distributed.placement import Shard
from runner.kernels.reproducible import row_chunks
from runner.kernels.threads import all_threads
from runner.pipeline.model import Model
from runner.train.state import Snapshot, Stateful


class WeightCopy(Stateful):
    """It starts from the present values of `shards`. Checkpoints keep it under `name`/."""

    def __init__(self, name: str, model: Model, shards: Iterable[Shard]) -> None:
        self.name, self.model = name, model
        self.tensors = {shard: shard.value.clone() for shard in shards}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Temporarily replace the weights with these. All ranks must enter it."""
        self._swap()
        yield  # after an error the run ends, and the other ranks would not join a swap back
        self._swap()

    def is_in(self, checkpoint: Checkpoint) -> bool:
        return any(key.startswith(f"{self.name}/") for key in checkpoint.manifest.tensors)

    def save(self, snapshot: Snapshot) -> None:
        for shard, values in self.tensors.items():
            if shard.counted:
                snapshot.tensors[f"{self.name}/{shard.name}"] = part_of(shard, values)

    def read(self, checkpoint: Checkpoint, model: Model) -> None:
        """A tensor without a saved copy starts from its saved weights."""
        for shard, values in self.tensors.items():
            if shard.counted:
                key = weight_key(checkpoint, shard.name, self.name)
                read(checkpoint, key, part_of(shard, values))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.broadcast({shard: [values] for shard, values in self.tensors.items()})

    def _swap(self) -> None:
        has_frozen = any(
            isinstance(shard.tensor, torch.nn.Parameter) and not shard.trainable
            for shard in self.tensors
        )
        with self.model.changing_weights(frozen_too=has_frozen), all_threads():
            for shard, values in self.tensors.items():
                for live, kept in zip(row_chunks(shard.value), row_chunks(values), strict=True):
                    before = live.clone()
                    live.copy_(kept)
                    kept.copy_(before)
