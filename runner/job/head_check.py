"""Finding out whether a user's own last layer computes the cross-entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.models.blocks import Head
from runner.nn.batch import IGNORE, Batch
from runner.pipeline.model import Model
from runner.pipeline.stage import Activations


class HeadCheck:
    """Compares each loss of the last layer with the cross-entropy of that layer's logits."""

    def __init__(self, model: Model, config: ModelConfig) -> None:
        self.mesh, self.agrees, stage = model.mesh, True, model.stages()[-1]
        self.tolerance = 1e-4 if stage.dtype == torch.float32 else 1e-2
        head = stage.layers[-1]
        if stage.last and config.provider and not config.objective and type(head) is not Head:
            head.register_forward_hook(self._compare)

    def is_cross_entropy(self) -> bool:
        """Whether all losses so far have agreed. All ranks must call it."""
        return all(self.mesh.host.all_gather_object(self.agrees))

    def _compare(self, head: nn.Module, inputs: tuple[Activations, Batch], loss: Tensor) -> None:
        x, batch = inputs
        if batch.labels is None or not self.agrees:
            return
        try:
            logits = head(x, batch.with_fields(labels=None)).flatten(0, -2).float()
            labels = batch.labels.flatten()
            # On a GPU, a label outside the logits would fail as a device-side assertion.
            self.agrees = bool(labels.max() < logits.shape[-1]) and torch.allclose(
                F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum"),
                loss.float(),
                rtol=self.tolerance,
                atol=self.tolerance,
                equal_nan=True,
            )
        except torch.OutOfMemoryError:
            raise
        except Exception:
            self.agrees = False  # it needs labels, or its output isn't logits over their classes
