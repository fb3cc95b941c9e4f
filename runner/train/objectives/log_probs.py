"""An objective that is a function of per-token log-probabilities: `api.Objective`.

A subclass writes `terms`, and sees whole samples on every layout. For example:

    class Focal(LogProbObjective):
        options = {"gamma": 2.0}
        logged = ["confidence"]

        def terms(self, log_probs, samples):
            confidence = log_probs.exp()
            weights = (1 - confidence) ** self.options["gamma"]
            return {"loss": -weights * log_probs, "confidence": confidence}

With `uses_reference`, all of a step's micro-batches first go through the model with its starting
weights swapped in, and `samples["reference"]` has the log-probabilities of that pass.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.config.request import suggest
from runner.config.schema import Config
from runner.data.sample import IGNORE, Samples
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.kernels.cpu import limit_kernel_caches
from runner.kernels.host import to_device
from runner.nn.batch import Batch
from runner.nn.context import gather_from_cp_region
from runner.pipeline.model import Model
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.objectives.base import TrainingObjective
from runner.train.objectives.rows import Packing, lengths_of, rows_of
from runner.train.state import Snapshot
from runner.train.weight_copy import WeightCopy

log = logging.getLogger(__name__)

CACHED_KERNELS = 64  # enough for the matmuls of a forward and a backward pass

Tensors = Mapping[str, Tensor]


class _Fields(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        hint = "; set uses_reference = True in the class" * (name == "reference")
        raise InputError(f'the samples have no "{name}", but {", ".join(self)}{hint}')


class _RowsOfSamples(Batch):
    """The rows that the model reads, and the samples that they were made of."""

    samples: dict[str, Tensor]
    places: Tensor | None  # as in `Rows`. Without them, each row is a sample


class LogProbObjective(TrainingObjective):
    per: Literal["token", "sample"] = "token"  # what the loss is a mean over
    logged: Sequence[str] = ()  # further terms, whose means are logged as train/NAME and valid/NAME
    options: Mapping[str, Any] = {}  # the defaults of its `objective.options`
    uses_reference = False
    reserved: Sequence[str] = (
        "loss",
        "grad_norm",
        "lr",
        "loss_scale",
        "skipped",
        "checksum",
        "tokens",
        "samples",
    )
    temperature = 1.0  # which divides the logits

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, mesh, tokenizer)
        for name in config.objective.options.keys() - self.options.keys():
            hint = suggest(name, self.options) or f"; it has {', '.join(self.options) or 'none'}"
            raise InputError(
                f"objective.options.{name} is not among the options of {type(self).__name__}{hint}"
            )
        if taken := [name for name in self.logged if name in self.reserved]:
            raise InputError(f"{type(self).__name__} logs {taken[0]}, which the run has already")
        self.options = {**self.options, **config.objective.options}
        self.reference: WeightCopy | None = None
        if config.data.holds != "documents" and mesh.device.type == "cpu":
            limit_kernel_caches(CACHED_KERNELS)  # each micro-batch has a length of its own

    def terms(self, log_probs: Tensor, samples: Tensors) -> Tensors:
        """The "loss" and each of `logged`, with one value for each token or for each sample.

        `log_probs` has the shape of `samples["labels"]`, and is 0 where that is `IGNORE`. Values of
        such tokens, and of samples without any label, are left out of the means.
        """
        raise InputError(f"{type(self).__name__} needs a method terms(self, log_probs, samples)")

    @property
    def statistics(self) -> Sequence[str]:  # type: ignore[override]
        return [f"train/{name}" for name in self.logged]

    def monitors(self, log_probs: Tensor, samples: Tensors) -> Tensors:
        """Terms of a built-in objective's further `statistics`, which its subclasses get too."""
        return {}

    def attach(self, pipeline: Pipeline) -> None:
        super().attach(pipeline)
        model, is_text = pipeline.model, self.config.data.holds == "documents"
        self._packing = None if is_text else Packing.for_model(model, self.config)
        if self.uses_reference:
            changing = (shard for shard in model.shards if not shard.placement.frozen_base)
            self.reference = WeightCopy("reference", model, changing)

    def micro_batches(self, samples: Samples, size: int) -> list[Batch]:
        starts = range(0, len(samples["sample_ids"]), size)
        each = ({name: x[at : at + size] for name, x in samples.items()} for at in starts)
        batches = self._marked(list(map(self._batch, each)))
        if self.per == "sample" and self._packing in (None, Packing.PADDED):
            self._weigh_auxiliary_losses(batches, samples)
        if self.reference is not None:
            with self.reference.swapped_in():
                self.pipeline.run(batches, _ReferencePass(self))
        return batches

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        assert isinstance(batch, _RowsOfSamples)
        counts = batch.samples["labels"] != IGNORE
        counts = counts if self.per == "token" else counts.flatten(1).any(1)
        log_probs = self.log_probs(head, batch)
        terms = self.terms(log_probs, batch.samples)
        self._check(terms, counts.shape, learns=log_probs.requires_grad)
        terms = {**terms, **self.monitors(log_probs.detach(), batch.samples)}
        # Each cp rank has the whole sums, and the ranks' results are added up.
        sums = {n: x.float().where(counts, 0).sum() / self.mesh.cp.size for n, x in terms.items()}
        for name in self.statistics:
            batch.record(name, sums[name.removeprefix("train/")])
        return sums["loss"]

    def log_probs(self, head: LastLayer, batch: _RowsOfSamples) -> Tensor:
        """In the shape of the samples' labels."""
        of_rows, labels = head.log_probs(batch, self.temperature), batch.samples["labels"]
        if batch.part is not None:
            of_rows = gather_from_cp_region(of_rows, batch.part, self.mesh)
        found = of_rows if batch.places is None else of_rows.take(batch.places)
        return found.view(labels.shape).where(labels != IGNORE, 0)

    def count(self, samples: Samples) -> int:
        if self.per == "token":
            return self.labelled_tokens(samples)
        labels = samples["labels"]
        return int((labels != IGNORE).reshape(len(labels), -1).any(1).sum())

    def capacity(self, samples: Samples) -> int:
        return samples["labels"].size if self.per == "token" else len(samples["labels"])

    def tokens(self, samples: Samples) -> int:
        if self._packing is None:
            return super().tokens(samples)
        return int(lengths_of(samples["labels"]).sum())

    def metrics(self, loss: float, totals: Mapping[str, int]) -> dict[str, float]:
        found = {"loss": loss, "tokens": totals["labelled_tokens"]}
        return found | ({"samples": totals["count"]} if self.per == "sample" else {})

    def tallies(self, samples: Samples) -> dict[str, int]:
        return {"labelled_tokens": self.labelled_tokens(samples)}

    def load_for_evaluation(self, checkpoint: Checkpoint | None) -> None:
        if self.reference is None:
            return
        if checkpoint is None or not self.reference.is_in(checkpoint):
            raise InputError(
                f"the loss of {type(self).__name__} compares a model with the weights that its "
                "training started from, and only that run's own checkpoints hold those. Set "
                "checkpoint.load to one, or score text with objective=lm"
            )
        self.read(checkpoint, self.pipeline.model)
        self.restore(checkpoint)

    def save(self, snapshot: Snapshot) -> None:
        if self.reference is not None:
            self.reference.save(snapshot)

    def read(self, checkpoint: Checkpoint, model: Model) -> None:
        if self.reference is not None:
            self.reference.read(checkpoint, model)

    def restore(self, checkpoint: Checkpoint) -> None:
        if self.reference is not None:
            self.reference.restore(checkpoint)
            if not self.reference.is_in(checkpoint):
                log.info("the reference model is now that of %s, which has none", checkpoint.folder)

    def _batch(self, samples: Samples) -> Batch:
        device = self.mesh.device
        if self._packing is None:
            fields, places = samples, None
        else:
            fields, places = rows_of(samples, self._packing, self.config)
            longest = places.shape[1]
            samples = {n: x[..., :longest] if x.ndim > 1 else x for n, x in samples.items()}
        batch = _RowsOfSamples.of(fields, device)
        batch.most_labels = self.labelled_tokens(samples)
        batch.samples = _Fields({name: to_device(x, device) for name, x in samples.items()})
        batch.places = None if places is None else to_device(places, device)
        return batch

    def _weigh_auxiliary_losses(self, batches: Sequence[Batch], samples: Samples) -> None:
        """Layers add sums over tokens, but the step's loss is divided by its count of samples."""
        own = torch.tensor([self.count(samples), self.labelled_tokens(samples)])
        count, tokens = self.mesh.host.all_reduce_(own).tolist()
        for batch in batches:
            batch.auxiliary_weight = count / max(tokens, 1)

    def _check(self, terms: object, shape: torch.Size, *, learns: bool) -> None:
        place, names = f"{type(self).__name__}.terms", ["loss", *self.logged]
        if not isinstance(terms, Mapping) or terms.keys() != set(names):
            found = list(terms) if isinstance(terms, Mapping) else f"a {type(terms).__name__}"
            raise InputError(
                f'{place} must return a dict of "loss" and the names in `logged`, {names}, but '
                f"returned {found}"
            )
        for name, values in terms.items():
            if not isinstance(values, Tensor) or values.shape != shape:
                found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise InputError(
                    f'{place}: with per="{self.per}", "{name}" needs a value for each {self.per}, '
                    f"of shape {list(shape)}, but is {found}. Lockstep takes the mean"
                )
        if learns and not terms["loss"].requires_grad:
            raise InputError(f'{place}: its "loss" has no gradient, so nothing would be learned')


class _ReferencePass(Objective):
    """Leaves the log-probabilities with each batch's samples, on the ranks of the last stage."""

    def __init__(self, objective: LogProbObjective) -> None:
        self.objective = objective

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        assert isinstance(batch, _RowsOfSamples)
        batch.samples["reference"] = self.objective.log_probs(head, batch)
        return batch.samples["reference"].new_zeros(())
