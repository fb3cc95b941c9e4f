"""The objective's metrics on held-out samples."""

import math
from collections import Counter
from collections.abc import Iterable

from runner.data.iterators import Samples
from runner.pipeline.pipeline import Pipeline
from runner.train.microbatches import micro_batches
from runner.train.objectives.base import TrainingObjective
from runner.train.step_gather import gather_sums


def evaluate(
    pipeline: Pipeline, batches: Iterable[Samples], micro_batch: int, objective: TrainingObjective
) -> dict[str, float]:
    """All ranks call it. `loss` is the global sum over the global count, not a mean of means."""
    mesh, losses, tallies = pipeline.model.mesh, [], Counter[str]()
    for samples in batches:
        losses += pipeline.run(micro_batches(samples, micro_batch, mesh.device), objective).results
        tallies.update({"count": objective.count(samples), **objective.tallies(samples)})
    terms = [loss.double() for loss in losses] if mesh.is_loss_rank else []
    counts = tallies if mesh.is_loss_rank else dict.fromkeys(tallies, 0)
    sums, gathered = gather_sums({"loss": terms}, counts, mesh)
    totals = {name: int(gathered[name].sum()) for name in tallies}
    loss = sums["loss"] / totals["count"] if totals["count"] else math.nan
    return objective.metrics(loss, totals)
