"""What every layer is told about the samples that pass through it."""

import copy
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from runner.data.sample import IGNORE as IGNORE


class AttentionCache(Protocol):
    """Keys and values of earlier positions, kept while decoding."""

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add `key` and `value`, [batch, heads, new, head], and return all that `layer` has."""
        ...

    def remember(
        self, layer: nn.Module, compute: Callable[[], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """The keys and values of an encoder's output, which only the first step computes."""
        ...


class Batch:
    """A micro-batch. Every stage gets its own, so only activations travel between stages.

    `fields` are the samples' arrays, stacked: `tokens`, `labels`, `sample_ids` and whatever else
    the data set gives. The head gives the loss if there are labels, and logits if not.
    """

    def __init__(
        self, fields: Mapping[str, Tensor], cache: AttentionCache | None = None, key: int = 0
    ) -> None:
        self.fields = dict(fields)
        self.shapes = tuple(tensor.shape for tensor in fields.values())
        self.cache = cache
        self.key = key  # tells this micro-batch from the run's others, without asking the device
        self.losses: list[Tensor] | None = []  # None once the stage has taken them
        self.records: list[tuple[str, Tensor]] = []

    @property
    def tokens(self) -> Tensor:
        """[batch, sequence]"""
        return self.fields["tokens"]

    @property
    def labels(self) -> Tensor | None:
        """[batch, sequence]: the token that should follow each position, or `IGNORE`."""
        return self.fields.get("labels")

    @property
    def positions(self) -> Tensor:
        """[batch or 1, sequence]"""
        if "positions" not in self.fields:
            positions = torch.arange(self.tokens.size(1), device=self.tokens.device)
            self.fields["positions"] = positions[None]
        return self.fields["positions"]

    @property
    def mask(self) -> Tensor | None:
        """[batch, 1, queries, keys], true where attention is allowed. None means causal.

        T5 gives its attention a mask of floats instead, which is added to the scores.
        """
        if "mask" not in self.fields and "documents" in self.fields:
            documents = self.fields["documents"]
            self.fields["mask"] = (documents[:, None, :, None] == documents[:, None, None]).tril()
        return self.fields.get("mask")

    def with_fields(self, **fields: Tensor | None) -> "Batch":
        """This batch with other `fields`, or without those that are None. Losses still reach it."""
        batch = copy.copy(self)
        batch.fields = {name: t for name, t in (self.fields | fields).items() if t is not None}
        return batch

    def add_loss(self, loss: Tensor) -> None:
        """Train on `loss` too. Like the main loss, it is a sum over the valid tokens."""
        if self.losses is not None:  # a recomputation adds nothing
            self.losses.append(loss)

    def record(self, name: str, total: Tensor) -> None:
        """Log `total` per valid token as `name`, which the layer lists in its `statistics`."""
        self.records.append((name, total.detach()))
