"""The default objective: predicting each labelled token."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runner.config.references import load_reference
from runner.config.schema import Config
from runner.data.sample import IGNORE, Samples
from runner.distributed.mesh import Mesh
from runner.nn.batch import Batch
from runner.pipeline.objective import LastLayer
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.objectives.base import TrainingObjective


class LanguageModeling(TrainingObjective):
    """The last layer's own loss or, in training, a user's `model.loss` of the logits."""

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, mesh, tokenizer)
        self.training_loss: Callable[[Tensor, Batch], Tensor] | None = None
        if config.model.loss:
            self.training_loss = load_reference("model.loss", config.model.loss)

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        if head.training and self.training_loss is not None:
            return self.training_loss(head.logits(batch), batch)
        return head(batch)  # the built-in head fuses the cross-entropy with the projection

    def tallies(self, samples: Samples) -> dict[str, int]:
        if (lengths := self._byte_lengths) is None:
            return {"bytes": 0}
        labels = samples["labels"]
        return {"bytes": int(lengths[labels[(labels != IGNORE) & (labels < len(lengths))]].sum())}

    @functools.cached_property
    def _byte_lengths(self) -> NDArray[np.integer] | None:
        return None if self.tokenizer is None else self.tokenizer.byte_lengths()

    def metrics(self, loss: float, totals: Mapping[str, int]) -> dict[str, float]:
        bits = loss * totals["count"] / math.log(2)
        return {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            "bits_per_byte": bits / totals["bytes"] if totals["bytes"] else math.nan,
            "tokens": totals["count"],
            "bytes": totals["bytes"],
        }
