"""The objective's metrics on held-out samples."""

import math
from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from runner.data.sample import Samples
from runner.pipeline.pipeline import Pipeline
from runner.train.objectives.base import TrainingObjective


def evaluate(
    pipeline: Pipeline, batches: Iterable[Samples], micro_batch: int, objective: TrainingObjective
) -> dict[str, float]:
    """`objective.metrics`, and the mean of each of its `statistics`, without their "train/".

    All ranks call it. A mean is the global sum over the global count, not a mean of means.
    """
    mesh, tallies = pipeline.model.mesh, Counter[str]()
    terms: dict[str, list[Tensor]] = {name: [] for name in ("loss", *objective.statistics)}
    for samples in batches:
        output = pipeline.run(objective.micro_batches(samples, micro_batch), objective)
        terms["loss"] += [loss.double() for loss in output.results if mesh.is_loss_rank]
        for name, total in output.records:
            if name in objective.statistics and mesh.tp.rank == 0:
                terms[str(name)].append(total.double())
        tallies.update({"count": objective.count(samples), **objective.tallies(samples)})
    counts = tallies if mesh.is_loss_rank else dict.fromkeys(tallies, 0)
    sums, gathered = mesh.numerics.gather_sums(terms, counts)
    totals = {name: int(gathered[name].sum()) for name in tallies}
    means = {
        name.removeprefix("train/"): sums[name] / totals["count"] if totals["count"] else math.nan
        for name in terms
    }
    return objective.metrics(means["loss"], totals) | means
