"""The gradient's global norm, from numbers that ride on the step's all-gather."""

import logging
import math
from collections.abc import Mapping

from torch import Tensor

from runner.pipeline.model import Model
from runner.train.clipping import combine_norms, local_grad_norm
from runner.train.exact_norm import exact_norms, local_peak, own_elements

log = logging.getLogger(__name__)


class GradientNorm:
    def __init__(self, model: Model, p: float) -> None:
        self.model, self.p = model, p

    def rank_values(self, micro_batches: int) -> dict[str, Tensor | float]:
        """What this rank adds to the all-gather. The global batch had `micro_batches`."""
        return {"norm": local_grad_norm(self.model.trainable, self.p, self.model.mesh.device)}

    def combine(self, table: Mapping[str, Tensor]) -> float:
        """The norm, which isn't finite if the gradient is unusable. All ranks must call it."""
        return combine_norms(table["norm"], self.p).item()


class ExactGradientNorm(GradientNorm):
    """For `train.exact`. It takes a second all-gather."""

    def rank_values(self, micro_batches: int) -> dict[str, Tensor | float]:
        fixed_point = self.model.data_parallel.fixed_point
        assert fixed_point is not None
        return {"peak": local_peak(self._own()), "fullness": fixed_point.fullness(micro_batches)}

    def combine(self, table: Mapping[str, Tensor]) -> float:
        fullness = table["fullness"].amax().item()
        if 1 <= fullness < math.inf:
            log.warning(
                "a gradient is %.3g times too large for the accumulators of train.exact, so this "
                "step is skipped. If the loss is that large by design, scale it down",
                fullness,
            )
        if not fullness < 1:
            return math.nan
        return exact_norms({"peak": self._own()}, self.p, self.model.mesh, table)["peak"]

    def _own(self) -> list[Tensor]:
        return [own_elements(shard, shard.grad) for shard in self.model.trainable]
