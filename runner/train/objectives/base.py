"""What a model is trained on: its loss, the count that divides it, and its validation metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.config.references import load_reference
from runner.config.schema import Config
from runner.distributed.mesh import Group, Mesh
from runner.errors import InputError
from runner.nn.batch import IGNORE, Batch
from runner.nn.context import all_gather_sequence, gather_from_cp_region
from runner.pipeline.objective import LastLayer, Objective

Arrays = Mapping[str, NDArray[Any]]  # one rank's samples of a global batch, stacked


class TrainingObjective(Objective, ABC):
    """A loss is a sum over terms, such as tokens. It is divided once, by all ranks' count."""

    @abstractmethod
    def count(self, samples: Arrays) -> int:
        """How many terms the loss of `samples` has."""

    @abstractmethod
    def capacity(self, samples: Arrays) -> int:
        """A bound on `count` that depends only on shapes, and so is the same on every rank."""

    @abstractmethod
    def tokens(self, samples: Arrays) -> int:
        """How much `samples` add to the run's `tokens`."""

    @abstractmethod
    def tallies(self, samples: Arrays) -> dict[str, int]:
        """Further counts that `metrics` needs, which are summed over all samples."""

    @abstractmethod
    def metrics(self, loss: float, totals: Mapping[str, int]) -> dict[str, float]:
        """The evaluation's figures, from the mean loss, the summed tallies and their `count`."""


@dataclass(frozen=True)
class LanguageModeling(TrainingObjective):
    """Predicting each labelled token, with the cross-entropy or a user's `model.loss`."""

    training_loss: Callable[[Tensor, Batch], Tensor] | None = None  # from the logits
    byte_lengths: NDArray[np.int64] | None = None  # of each token's text, for bits per byte

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        if head.training and self.training_loss is not None:
            return self.training_loss(head.logits(batch), batch)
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


@dataclass(frozen=True)
class SampleLoss(TrainingObjective):
    """A user's `model.objective`: one loss for each sample, which has `inputs` and no tokens."""

    losses: Callable[[Tensor, Batch], Tensor]  # from the last layer's output
    seq_len: int
    mesh: Mesh

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        losses = self.losses(*self._whole_samples(head(batch), batch))
        mask = batch.fields["loss_mask"]
        if not isinstance(losses, Tensor) or losses.shape != mask.shape:
            found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise InputError(
                f"model.objective must return one loss for each sample, of shape [{len(mask)}], "
                f"but returned {found}; reduce over all dimensions but the first"
            )
        total = losses.float().where(mask, 0).sum()
        return total if batch.part is None else total / self.mesh.cp.size  # they are summed over cp

    def count(self, samples: Arrays) -> int:
        return int(samples["loss_mask"].sum())

    def capacity(self, samples: Arrays) -> int:
        return len(samples["loss_mask"])

    def tokens(self, samples: Arrays) -> int:
        return len(samples["loss_mask"]) * self.seq_len

    def tallies(self, samples: Arrays) -> dict[str, int]:
        return {}

    def metrics(self, loss: float, totals: Mapping[str, int]) -> dict[str, float]:
        return {"loss": loss, "samples": totals["count"], "tokens": totals["count"] * self.seq_len}

    def _whole_samples(self, output: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        """All-gather the sequences, so that the user's function sees the same on every layout."""
        mesh, part = self.mesh, batch.part
        if part is not None and part.length != self.seq_len:
            raise InputError(
                f"parallel.cp splits the samples' inputs along their first dimension, which must "
                f"be data.seq_len={self.seq_len} long, but is {part.length}"
            )
        if mesh.sequence_parallel or part is not None:
            own = self.seq_len if part is None else len(part.indices)
            own //= mesh.tp.size if mesh.sequence_parallel else 1
            if output.shape[1:2] != (own,):
                raise InputError(
                    f"this layout splits data.seq_len={self.seq_len} between ranks, so the last "
                    f"layer must return this rank's positions, [batch, {own}, ...], but returned "
                    f"{list(output.shape)}; pool or reshape in model.objective instead"
                )
        if mesh.sequence_parallel:
            output = _gather_over_tp(output, mesh.tp)
        if part is not None:
            output = gather_from_cp_region(output, part, mesh)
            split = {name: batch.fields[name] for name in ("inputs", "positions")}
            whole = {name: all_gather_sequence(x, part.length, mesh) for name, x in split.items()}
            batch = batch.with_fields(**whole)
        return output.float(), batch


def _gather_over_tp(part: Tensor, group: Group) -> Tensor:
    """Every rank goes on to compute the same loss, so backward only takes this rank's part."""
    parts = list(group.all_gather_stacked(part.detach()))
    parts[group.rank] = part
    return torch.cat(parts, 1)


def objective_of(config: Config, mesh: Mesh) -> TrainingObjective:
    model = config.model
    if model.objective is not None:
        losses = load_reference("model.objective", model.objective)
        return SampleLoss(losses, config.data.seq_len, mesh)
    return LanguageModeling(load_reference("model.loss", model.loss) if model.loss else None)
