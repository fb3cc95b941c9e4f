"""Qwen3.5's full attention, whose heads' results pass through a sigmoid gate."""

from torch import Tensor

from runner.config.model import ModelConfig
from runner.distributed.mesh import Mesh
from runner.models.mlp import heads_linear
from runner.models.rope import RotaryAttention
from runner.nn.batch import Batch


class GatedAttention(RotaryAttention):
    def _add_projections(self, config: ModelConfig, mesh: Mesh) -> None:
        super()._add_projections(config, mesh)
        self.output_gate = heads_linear(config.heads, config, mesh)

    def prepare_output(self, mixed: Tensor, x: Tensor, batch: Batch) -> Tensor:
        (gate,) = self._heads(x, self.output_gate)
        return mixed * gate.sigmoid()
