"""An objective in one file: a preference loss on pairs, against a frozen reference model."""

import numpy as np
import torch.nn.functional as F

from runner.assembly import get_model
from runner.config import keys
from runner.data.sample import IGNORE
from runner.data.sample_format import SampleFormat
from runner.nn.context import gather_from_cp_region
from runner.pipeline.pipeline import Pipeline
from runner.train.objectives.base import TrainingObjective
from runner.train.objectives.multiple_choice import RowLikelihoods

BETA, REFERENCE_SEED = 0.5, 99


class Pairs:
    """Each window of text is preferred to its reversal."""

    def __init__(self, windows):
        self.windows = windows

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        window = self.windows[index]
        text = np.append(window["tokens"], window["labels"][-1])
        both = np.stack([text, text[::-1]])
        labels = both[:, 1:].copy()
        labels[:, :3] = IGNORE  # the prompt
        return {"tokens": both[:, :-1], "labels": labels, "is_pair": np.array([True, True])}


class PairFormat(SampleFormat):
    full_windows = True

    def from_text(self, dataset, tokenizer):
        return Pairs(dataset)

    def mask_padding(self, samples, rows):
        samples["is_pair"][rows] = False


class PairLoss(TrainingObjective):
    sample_format = PairFormat
    statistics = ("train/margin",)

    def __init__(self, config, mesh, tokenizer=None):
        super().__init__(config, mesh)
        other = keys.replace(config, {"seed": REFERENCE_SEED})
        self.reference = Pipeline(get_model(other, mesh, wrap_with_ddp=False))

    def micro_batches(self, samples, size):
        """A pair becomes two neighbouring rows, which get their likelihoods under the reference."""
        rows = {name: array.reshape(-1, *array.shape[2:]) for name, array in samples.items()}
        rows["sample_ids"] = samples["sample_ids"].repeat(2)
        batches = super().micro_batches(rows, 2 * size)
        results = self.reference.run(batches, RowLikelihoods()).results
        for batch, likelihoods in zip(batches, results, strict=False):  # on the last stage
            batch.fields["reference"] = likelihoods
        return batches

    def compute(self, head, batch):
        log_probs, share = head.log_probs(batch), 1
        if batch.part is not None:  # each cp rank computes the whole loss, and they are added up
            log_probs = gather_from_cp_region(log_probs, batch.part, self.mesh)
            share = 1 / self.mesh.cp.size
        chosen, rejected = (log_probs.sum(1) - batch.fields["reference"]).view(-1, 2).unbind(1)
        margins, weights = chosen - rejected, batch.fields["is_pair"][::2] * share
        batch.record("train/margin", (margins * weights).sum())
        return -(F.logsigmoid(BETA * margins) * weights).sum()

    def count(self, samples):
        return int(samples["is_pair"][:, 0].sum())

    def capacity(self, samples):
        return len(samples["is_pair"])
