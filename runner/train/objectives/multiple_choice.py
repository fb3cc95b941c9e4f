"""`eval.choices`: the log-likelihood of each continuation of a multiple-choice set, on any layout.

Continuations of similar length share a micro-batch, which is padded only to the longest of them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.config import batches
from runner.config.schema import Config
from runner.data.choices import Continuation
from runner.data.sample import Samples
from runner.nn.batch import IGNORE, Batch
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.pipeline import Pipeline
from runner.train.objectives.base import micro_batches

LENGTH_MULTIPLE = 8  # fewer different shapes, for the kernels' caches and the pipeline's headers
MICRO_BATCHES_AT_A_TIME = 64


class RowLikelihoods(Objective):
    """The log-likelihood of each row's labelled tokens, [batch]."""

    varying_shapes = True

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        return head.log_probs(batch).sum(1)


def log_likelihoods(
    pipeline: Pipeline, continuations: Sequence[Continuation], config: Config
) -> NDArray[np.float64]:
    """All ranks call it, and get the same. `continuations` are sorted, the longest first."""
    mesh, shares = pipeline.model.mesh, _shares(continuations, config, pipeline.model.mesh.dp.rank)
    rows: list[int] = []
    likelihoods: list[Tensor] = []
    while some := list(itertools.islice(shares, MICRO_BATCHES_AT_A_TIME)):
        ids = [samples["sample_ids"] for samples in some]
        split = (micro_batches(s, len(s["sample_ids"]), mesh.device) for s in some)
        likelihoods += pipeline.run(list(itertools.chain(*split)), RowLikelihoods()).results
        rows += np.concatenate(ids).tolist()
    scores = torch.zeros(len(continuations) + 1, dtype=torch.float64)  # the last is the padding's
    if mesh.is_loss_rank:
        scores[rows] = torch.cat(likelihoods).cpu().double()
    return mesh.host.all_reduce_(scores)[:-1].numpy()


def _shares(continuations: Sequence[Continuation], config: Config, rank: int) -> Iterator[Samples]:
    """A dp rank's micro-batches, each with about as many tokens as one of training.

    They are formed before they are dealt out, so they don't depend on dp. All ranks get equally
    many, as the collectives of FSDP and experts need.
    """
    parallel, start, count = config.parallel, 0, len(continuations)
    budget = batches.micro_batch(config) * config.data.seq_len
    split = 1 if config.train.exact else 2 * parallel.cp * parallel.sequence_unit
    unit = math.lcm(LENGTH_MULTIPLE, split)
    groups = []
    while start < count:
        length = math.ceil((len(continuations[start].tokens) - 1) / unit) * unit
        stop = min(start + max(1, budget // length), count)
        groups.append((range(start, stop), length))
        start = stop
    groups += [(range(count, count + 1), unit)] * (-len(groups) % parallel.dp)
    for rows, length in groups[rank :: parallel.dp]:
        yield _padded(continuations, rows, length, config.model.positions)


def _padded(continuations: Sequence[Continuation], rows: range, length: int, limit: int) -> Samples:
    """Only a choice's tokens have labels. A row beyond the last continuation has none."""
    tokens, labels = np.zeros((len(rows), length), np.int64), np.full((len(rows), length), IGNORE)
    for row, (ids, scored) in enumerate(continuations[rows.start : rows.stop]):
        tokens[row, : len(ids) - 1] = ids[:-1]
        labels[row, len(ids) - 1 - scored : len(ids) - 1] = ids[-scored:]
    samples = {"tokens": tokens, "labels": labels, "sample_ids": np.array(rows)}
    if length > limit:  # the padding lies beyond the model's last position
        samples["positions"] = np.tile(np.minimum(np.arange(length), limit - 1), (len(rows), 1))
    return samples
