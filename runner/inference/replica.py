"""One rank's part of a prefill or decode step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from runner.inference.cache import SlotCache
from runner.inference.sampling import score_rows
from runner.inference.steps import Score, Step
from runner.kernels.cpu import pack
from runner.kernels.host import to_device
from runner.nn.batch import Batch
from runner.nn.head import VocabParallelHead
from runner.nn.layers import ColumnParallelLinear, RowParallelLinear
from runner.pipeline.model import Model
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.pipeline import Pipeline


class Replica:
    """Runs steps through this rank's stages. With `pack_weights`, the weights must not change."""

    def __init__(self, model: Model, vocab_size: int, *, pack_weights: bool) -> None:
        self.mesh, self.vocab_size = model.mesh, vocab_size
        self.cache = SlotCache()
        # Inference mode has less overhead, but what a layer caches under it can't be trained on.
        self._no_grad = torch.inference_mode if pack_weights else torch.no_grad
        self._pipeline = Pipeline(model)
        self.dtype = model.stages()[-1].dtype
        for module in nn.ModuleList(model).modules() if pack_weights else ():
            if isinstance(module, ColumnParallelLinear | RowParallelLinear | VocabParallelHead):
                pack(module.weight, self.dtype)

    def run(self, step: Step) -> list[list[Score]] | None:
        """Each row's scores, on the replica's loss rank, and None on its other ranks."""
        lengths = [len(row.tokens) for row in step.rows]
        last_only = max(lengths) > 1 and not any(row.known for row in step.rows)
        with self._no_grad():
            batch = self._batch(step)
            last = to_device([[n - 1] for n in lengths], self.mesh.device) if last_only else None
            results = self._pipeline.run([batch], _Logits(last)).results
            if not self.mesh.is_loss_rank:
                return None
            return score_rows(step.rows, results[0], self.vocab_size)

    def _batch(self, step: Step) -> Batch:
        rows, device = step.rows, self.mesh.device
        tokens = self._padded([row.tokens for row in rows])
        starts = to_device([[row.start] for row in rows], device)
        positions = starts + torch.arange(tokens.size(1), device=device)
        self.cache.prepare(step, positions)
        fields = {"tokens": tokens}
        if rows[0].source_length:
            fields = {
                "tokens": self._padded([row.source for row in rows]),
                "attention_mask": self._padded([[1] * row.source_length for row in rows]).bool(),
                "decoder_tokens": tokens,
            }
        # The mask grows with every step, so it is left out of the `Batch.shapes` that p2p keys on.
        batch = Batch(fields, self.cache)
        if self.cache.mask is not None:
            batch.fields |= {"positions": positions, "mask": self.cache.mask}
        return batch

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        width = max(map(len, rows))
        padded = [[*row, *[0] * (width - len(row))] for row in rows]
        return to_device(np.array(padded, np.int64), self.mesh.device)


class _Logits(Objective):
    """Of every token or, given each row's last position, [rows, 1], of that alone."""

    whole_sequences = varying_shapes = True

    def __init__(self, last: Tensor | None) -> None:
        self.last = last

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        return head.logits(batch) if self.last is None else head.logits_at(batch, self.last)
