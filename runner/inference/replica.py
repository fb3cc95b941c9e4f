"""One rank's part of a prefill or decode step: from a `Step` to its rows' scores."""

import torch
from torch import Tensor

from runner.inference.cache import SlotCache
from runner.inference.codec import Codec
from runner.inference.sampling import score_rows
from runner.inference.steps import Score, Step
from runner.kernels.host import to_device
from runner.nn.batch import Batch
from runner.pipeline.model import Model
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.pipeline import Pipeline


class Replica:
    """Runs steps through this rank's stages. With `pack_weights`, the weights must not change."""

    def __init__(self, model: Model, codec: Codec, *, pack_weights: bool) -> None:
        self.mesh, self.dtype = model.mesh, model.stages()[-1].dtype
        self.cache = SlotCache()
        self._pipeline, self._codec = Pipeline(model), codec
        # Inference mode has less overhead, but what a layer caches under it can't be trained on.
        self._no_grad = torch.inference_mode if pack_weights else torch.no_grad
        if pack_weights:
            model.prepack_weights()

    def run(self, step: Step) -> list[list[Score]] | None:
        """Each row's scores, on the replica's loss rank, and None on its other ranks."""
        with self._no_grad():
            output = self._pipeline.run([self._batch(step)], Decoding(step))
            if not self.mesh.is_loss_rank:
                return None
            return score_rows(step.rows, output.results[0], self._codec.vocab_size)

    def _batch(self, step: Step) -> Batch:
        rows, device = step.rows, self.mesh.device
        fields = {name: to_device(x, device) for name, x in self._codec.format.fields(rows).items()}
        starts = to_device([[row.start] for row in rows], device)
        positions = starts + torch.arange(max([len(row.tokens) for row in rows]), device=device)
        self.cache.prepare(step, positions)
        # The mask grows with every step, so it is left out of the `Batch.shapes` that p2p keys on.
        batch = Batch(fields, self.cache)
        if self.cache.mask is not None:
            batch.fields |= {"positions": positions, "mask": self.cache.mask}
        return batch


class Decoding(Objective):
    """The logits that a step needs: of each row's last token, or of all if it scores a prompt."""

    whole_sequences = varying_shapes = True

    def __init__(self, step: Step) -> None:
        self._rows = step.rows

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        last = [[len(row.tokens) - 1] for row in self._rows]
        if max(last) == [0] or any(row.known for row in self._rows):
            return head.logits(batch)
        return head.logits_at(batch, to_device(last, batch.inputs.device))
