"""`model.objective`: a user's loss for each sample, whose arrays need not be tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.config.references import load_reference
from runner.config.schema import Config
from runner.data.sample import Sample, Samples
from runner.data.sample_format import SampleFormat
from runner.distributed.groups import Group
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.nn.batch import Batch
from runner.nn.context import all_gather_sequence, gather_from_cp_region
from runner.pipeline.objective import LastLayer
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.objectives.base import TrainingObjective

RESERVED_FIELDS = ("tokens", "loss_mask", "sample_ids", "documents")


class ArrayFormat(SampleFormat):
    """`inputs` and any other arrays. It adds `loss_mask`, which is false in a batch's padding."""

    def from_provider(self, sample: Any, index: int) -> Sample:
        place = f"data.provider={self.config.data.provider}: sample {index}"
        if not isinstance(sample, Mapping) or "inputs" not in sample:
            raise InputError(f"{place} must be a dict with inputs, which the first layer gets")
        arrays = {name: np.asarray(values) for name, values in sample.items()}
        for name, values in arrays.items():
            if name in RESERVED_FIELDS:
                raise InputError(f"{place} has the field {name}, which is Lockstep's; rename it")
            if values.dtype.kind not in "fiub":
                raise InputError(f"{place}: its {name} should be numbers, and is {values.dtype}")
            if values.dtype == np.float64:  # NumPy's default, which no layer takes
                arrays[name] = values.astype(np.float32)
        return arrays | {"loss_mask": np.array(True)}

    def mask_padding(self, samples: Samples, rows: NDArray[np.bool_]) -> None:
        samples["loss_mask"][rows] = False

    def example(self, tokenizer: Tokenizer) -> None:
        return None


class SampleLoss(TrainingObjective):
    """The mean over samples of `model.objective(output, batch)`."""

    sample_format = ArrayFormat

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, mesh)
        assert config.model.objective is not None
        self.losses = load_reference("model.objective", config.model.objective)
        self.seq_len = config.data.seq_len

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

    def labelled_tokens(self, samples: Samples) -> int:
        return int(samples["loss_mask"].sum())

    def capacity(self, samples: Samples) -> int:
        return len(samples["loss_mask"])

    def tokens(self, samples: Samples) -> int:
        return len(samples["loss_mask"]) * self.seq_len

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
