"""What a model is trained on: its loss, the count that divides it, and its validation metrics."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runner.parallel.batch import IGNORE, Batch

Arrays = Mapping[str, NDArray[Any]]  # one rank's samples of a global batch, stacked
Head = Callable[[Batch], Tensor]  # runs the model's last layer


class Objective(Protocol):
    """A loss is a sum over terms, such as tokens. It is divided once, by all ranks' count."""

    def inputs(self, batch: Batch) -> Tensor:
        """What the model's first layer is called with."""

    def loss(self, head: Head, batch: Batch, *, training: bool) -> Tensor:
        """The summed loss of a micro-batch."""

    def count(self, samples: Arrays) -> int:
        """How many terms the loss of `samples` has."""

    def capacity(self, samples: Arrays) -> int:
        """A bound on `count` that depends only on shapes, and so is the same on every rank."""

    def tokens(self, samples: Arrays) -> int:
        """How much `samples` add to the run's `tokens`."""

    def tallies(self, samples: Arrays) -> dict[str, int]:
        """Further counts that `metrics` needs, which are summed over all samples."""

    def metrics(self, loss: float, totals: Mapping[str, int]) -> dict[str, float]:
        """The evaluation's figures, from the mean loss, the summed tallies and their `count`."""


@dataclass(frozen=True)
class LanguageModeling:
    """Predicting each labelled token, with the cross-entropy or a user's `model.loss`."""

    training_loss: Callable[[Tensor, Batch], Tensor] | None = None  # from the logits
    byte_lengths: NDArray[np.int64] | None = None  # of each token's text, for bits per byte

    def inputs(self, batch: Batch) -> Tensor:
        return batch.tokens

    def loss(self, head: Head, batch: Batch, *, training: bool) -> Tensor:
        if training and self.training_loss is not None:
            return self.training_loss(head(batch.with_fields(labels=None)), batch)
        return head(batch)  # which fuses the cross-entropy, or without labels gives the logits

    def count(self, samples: Arrays) -> int:
        return int((samples["labels"] != IGNORE).sum())

    def capacity(self, samples: Arrays) -> int:
        return samples["labels"].size

    def tokens(self, samples: Arrays) -> int:
        return samples["tokens"].size

    def tallies(self, samples: Arrays) -> dict[str, int]:
        if (lengths := self.byte_lengths) is None:
            return {"bytes": 0}
        labels = samples["labels"]
        return {"bytes": int(lengths[labels[(labels != IGNORE) & (labels < len(lengths))]].sum())}

    def metrics(self, loss: float, totals: Mapping[str, int]) -> dict[str, float]:
        bits = loss * totals["count"] / math.log(2)
        return {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            "bits_per_byte": bits / totals["bytes"] if totals["bytes"] else math.nan,
            "tokens": totals["count"],
            "bytes": totals["bytes"],
        }
