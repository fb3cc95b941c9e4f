"""What a pass through the pipeline computes: the second argument of `Pipeline.run`.

The stages run every layer but the last. The objective then gets that layer, already bound to its
input, and asks it for what it needs. Its result is returned and, in training, differentiated:

    class RowLikelihoods(Objective):
        def compute(self, head, batch):
            return head.log_probs(batch).sum(1)

    pipeline.run(batches, RowLikelihoods()).results  # on the last stage, a [batch] for each batch

A training objective adds a count, metrics and data to this; see `train/objectives/`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from runner.nn.batch import IGNORE, Batch
from runner.nn.head import VocabParallelHead

# Computes a head's result from its projection and the projection's input.
Readout = Callable[[VocabParallelHead, Tensor], Tensor]


class Objective:
    """Computes what the last layer itself does: the summed loss or, without labels, the logits."""

    # If true, neither sequence nor context parallelism splits them. Such a pass can't train.
    whole_sequences = False
    # If true, nothing is compiled or tuned for a batch's shape.
    varying_shapes = False

    def before_micro_batch(self, batches: Sequence[Batch], index: int) -> None:
        """Called on all ranks in the tick in which `batches[index]` enters the first stage.

        So it may send some of `batches` through another model, by its `Pipeline.run_schedule`.
        """

    def compute(self, head: "LastLayer", batch: Batch) -> Tensor:
        """The result of one micro-batch, which must be the same on all tp ranks.

        If context parallelism has split `batch`, the cp ranks' results are added up.
        """
        return head(batch)


@dataclass(frozen=True)
class LastLayer:
    """A model's last layer, bound to the activations of one micro-batch.

    The built-in heads take a `Readout`, and so compute only what is asked for. Any other layer, a
    subclass of theirs included, is asked for all its logits.
    """

    module: nn.Module
    call: Callable[..., Tensor]  # `module`, with its first argument given
    training: bool

    def __call__(self, batch: Batch) -> Tensor:
        """The layer's own result."""
        return self.call(batch)

    def logits(self, batch: Batch) -> Tensor:
        """[batch, sequence, vocabulary], whole on every tp rank."""
        return self.call(batch.with_fields(labels=None))

    def logits_at(self, batch: Batch, positions: Tensor) -> Tensor:
        """[batch, n, vocabulary], at each row's `positions`, [batch, n]. Needs whole sequences."""

        def select(x: Tensor) -> Tensor:
            return x.gather(1, positions[..., None].expand(-1, -1, x.size(2)))

        def readout(projection: VocabParallelHead, x: Tensor) -> Tensor:
            return projection(select(x), None, batch)

        if self._takes_readout:
            return self.call(batch, readout=readout)
        return select(self.logits(batch))

    def log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """[batch, sequence] in fp32: each label's log-probability, or 0 where it is `IGNORE`.

        It is differentiable. Under context parallelism it covers this rank's tokens.
        """
        labels = batch.fields["labels"]

        def readout(projection: VocabParallelHead, x: Tensor) -> Tensor:
            return projection(x, labels, batch, log_probs=True, temperature=temperature)

        if self._takes_readout:
            return self.call(batch, readout=readout)
        logits = self.logits(batch).float().flatten(0, 1) / temperature
        losses = F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORE, reduction="none")
        return -losses.view(labels.shape)

    @property
    def is_fused(self) -> bool:
        """Whether `call` takes a `Readout`, and gives that a `VocabParallelHead` and its input."""
        return self._takes_readout and not getattr(self.module, "gets_logits", False)

    @property
    def _takes_readout(self) -> bool:
        return bool(vars(type(self.module)).get("takes_readout"))  # it is not inherited
