"""The loss on held-out samples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runner.data.iterators import Samples
from runner.parallel.batch import IGNORE
from runner.parallel.pipeline import Pipeline
from runner.training.microbatches import micro_batches
from runner.training.step_gather import gather_scalars


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan


def evaluate(
    pipeline: Pipeline,
    batches: Iterable[Samples],
    micro_batch: int,
    byte_lengths: NDArray[np.int64] | None = None,
) -> Score:
    """One sum over one count. With the tokenizer's `byte_lengths`, the text's bytes are counted."""
    mesh = pipeline.model.mesh
    losses, tokens, size = [], 0, 0
    for samples in batches:
        losses += pipeline.run(micro_batches(samples, micro_batch, mesh.device)).results
        labels = samples["labels"][samples["labels"] != IGNORE]
        tokens += len(labels)
        if byte_lengths is not None:
            size += int(byte_lengths[labels[labels < len(byte_lengths)]].sum())
    mine = {"nats": sum(loss.double() for loss in losses), "tokens": tokens, "bytes": size}
    totals = gather_scalars(mine if mesh.is_loss_rank else dict.fromkeys(mine, 0), mesh)
    return Score(
        totals["nats"].sum().item(), int(totals["tokens"].sum()), int(totals["bytes"].sum())
    )
