"""What the trainer needs of an objective, beyond the `compute` that the pipeline calls.

A step, and likewise an evaluation, goes:

    samples = collate(...)                            # in the objective's `sample_format`
    batches = objective.batches_of(samples, size)     # further models run in `micro_batches`
    sums = pipeline.run(batches, objective, scale)    # `compute` gives each batch's summed loss
    loss = sum(sums) / sum(objective.count(samples))  # both over all dp ranks

The loss is divided once, by the global count, so no layout changes a term's weight. For example:

    class FocalLoss(TrainingObjective):
        def compute(self, head, batch):
            log_probs = head.log_probs(batch)
            return -((1 - log_probs.exp()).square() * log_probs).sum()
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.config.schema import Config
from runner.data.sample import IGNORE, Samples, cut_of
from runner.data.sample_format import SampleFormat, text_format
from runner.distributed.mesh import Mesh
from runner.nn.batch import Batch
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.state import Stateful


class TrainingObjective(Objective, Stateful):
    """A loss that is a sum over terms. By default the terms are the labelled tokens.

    Checkpoints keep whatever its `save` adds.
    """

    sample_format: Callable[[Config], SampleFormat] = staticmethod(text_format)
    # The names, as in "train/margin", under which `compute` calls `batch.record` with a sum over
    # its terms. Their means are logged for each step, and for each evaluation.
    statistics: Sequence[str] = ()
    step_metrics: Mapping[str, float] = {}  # what `draw` measured, the same on all ranks
    _is_short = False  # whether this rank's share of the present batch is one of the smaller

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Tokenizer | None = None) -> None:
        """All ranks call it, so it may build further models. Metrics of text need `tokenizer`."""
        self.config, self.mesh, self.tokenizer = config, mesh, tokenizer

    def attach(self, pipeline: Pipeline) -> None:
        """Called once on all ranks, with the model that is trained or scored.

        That has its starting weights by now, unless a checkpoint is about to be `read`.
        """
        self.pipeline = pipeline

    def load_for_evaluation(self, checkpoint: Checkpoint | None) -> None:
        """In `task=eval`, after `attach`: take what the loss needs of the weights' checkpoint."""

    def draw(self, samples: Samples) -> Samples:
        """What a step trains on, given what it read. An override may generate it, on all ranks."""
        return samples

    def texts(self) -> list[tuple[str, str]]:
        """A few prompts of the last step, each with what was generated for it."""
        return []

    def batches_of(self, samples: Samples, size: int) -> list[Batch]:
        """The `micro_batches` of this rank's share. `size` is for `samples` that have no cut."""
        cut = cut_of(samples, size, self.mesh.dp.size)
        self._is_short = cut.is_short(self.mesh.dp.rank)
        return self._marked(self.micro_batches(samples, cut.micro_batch))

    def _marked(self, batches: list[Batch]) -> list[Batch]:
        """Tell any pipeline that runs `batches` whether other replicas have one more."""
        batches[-1].ends_short_share = self._is_short
        return batches

    def micro_batches(self, samples: Samples, size: int) -> list[Batch]:
        """This rank's `samples`, on its device, `size` at a time.

        All ranks call it before each pass. So an override may run the batches through the pipeline
        of another model, such as a frozen reference, and add the results to them as fields.
        """
        return self._marked(micro_batches(samples, size, self.mesh.device))

    def count(self, samples: Samples) -> int:
        """How many terms the loss of `samples` has."""
        return self.labelled_tokens(samples)

    def labelled_tokens(self, samples: Samples) -> int:
        """What the layers' own losses and statistics are sums over."""
        return int((samples["labels"] != IGNORE).sum())

    def capacity(self, samples: Samples) -> int:
        """A bound on `count` that depends only on shapes, and so is the same for each sample."""
        return samples["labels"].size

    def tokens(self, samples: Samples) -> int:
        """How much `samples` add to the run's `tokens`."""
        return samples["tokens"].size

    def tallies(self, samples: Samples) -> dict[str, int]:
        """Further counts that `metrics` needs."""
        return {}

    def metrics(self, loss: float, totals: Mapping[str, int]) -> dict[str, float]:
        """An evaluation's figures, from its mean loss and the totals of `count` and `tallies`.

        They include `loss`, and `tokens`, which is zero if nothing was scored.
        """
        return {"loss": loss, "tokens": totals["count"]}

    def validate(self, held_out: Iterable[Samples], micro_batch: int) -> dict[str, float]:
        """The figures of a held-out set, as the data gives it. All ranks call it."""
        return evaluate(self.pipeline, held_out, micro_batch, self)

    @property
    def validated(self) -> Sequence[str]:
        """Those of its figures that a validation during training logs."""
        return ["loss", *(name.removeprefix("train/") for name in self.statistics)]


def evaluate(
    pipeline: Pipeline, batches: Iterable[Samples], micro_batch: int, objective: TrainingObjective
) -> dict[str, float]:
    """`objective.metrics`, and the mean of each of its `statistics`, without their "train/".

    All ranks call it. A mean is the global sum over the global count, not a mean of means.
    """
    mesh, tallies = pipeline.model.mesh, Counter[str]()
    terms: dict[str, list[Tensor]] = {name: [] for name in ("loss", *objective.statistics)}
    for samples in batches:
        output = pipeline.run(objective.batches_of(samples, micro_batch), objective)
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


def micro_batches(samples: Samples, size: int, device: torch.device) -> list[Batch]:
    starts = range(0, len(samples["sample_ids"]), size)
    each = ({name: x[start : start + size] for name, x in samples.items()} for start in starts)
    return [Batch.of(arrays, device) for arrays in each]
