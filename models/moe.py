"""A mixture of experts in place of an MLP. It is dropless: experts have no capacity limit."""

import torch
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.kernels.grouped_matmul import has_grouped_kernel
from runner.models.mlp import ACTIVATIONS, residual_std
from runner.parallel.batch import IGNORE, Batch
from runner.parallel.collectives import copy_to_tp_region, reduce_from_tp_region
from runner.parallel.experts import ExpertLinear, Router, dispatch
from runner.parallel.mesh import Mesh


class MixtureOfExperts(nn.Module):
    """It is one tensor-parallel region, in which every rank routes the whole sequence alike."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.mesh = config, mesh
        experts, hidden, width = config.moe.experts, config.hidden, config.mlp_width

        def linear(outputs: int, inputs: int, split: int, std: float) -> ExpertLinear:
            return ExpertLinear(experts, outputs, inputs, split, mesh, bias=config.bias, std=std)

        self.activation = ACTIVATIONS[config.activation]
        self.router = Router(experts, hidden, config.moe.top_k, std=config.init_std)
        self.gate = linear(width, hidden, 1, config.init_std) if config.gated else None
        self.up = linear(width, hidden, 1, config.init_std)
        self.down = linear(hidden, width, 2, residual_std(config))
        loads = [f"moe/load/{expert}" for expert in range(experts)]
        self.statistics = ["moe/balance_loss", "moe/max_load", *loads]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = copy_to_tp_region(x, self.mesh)
        probabilities, chosen = self.router(x, batch)
        weights = probabilities.gather(-1, chosen)  # [batch, sequence, top_k]
        if self.config.moe.top_k > 1:  # a lone weight would become 1, and the router couldn't learn
            weights = weights / weights.sum(-1, keepdim=True)
        if self.training and batch.labels is not None:
            self._balance(probabilities, chosen, batch.labels != IGNORE, batch)
        experts, grouped = self.config.moe.experts, has_grouped_kernel(x, self.up.weight)
        outputs = dispatch(x, chosen, self._experts, experts, self.mesh.ep, ends_on_device=grouped)
        return reduce_from_tp_region((outputs * weights[..., None]).sum(-2).to(x.dtype), self.mesh)

    def cost(self, length: int) -> float:
        config = self.config
        expert = (3 if config.gated else 2) * config.mlp_width
        return config.hidden * (config.moe.experts + config.moe.top_k * expert)

    def _experts(self, x: Tensor, ends: Tensor) -> Tensor:
        up = self.up(x, ends)
        y = self.activation(up) if self.gate is None else self.activation(self.gate(x, ends)) * up
        return self.down(y, ends)

    def _balance(self, probabilities: Tensor, chosen: Tensor, valid: Tensor, batch: Batch) -> None:
        """The Switch Transformer's load-balancing loss for each sequence: 1 for an even load."""
        moe, layers = self.config.moe, self.config.layers
        valid = valid[..., None]
        picked = torch.zeros_like(probabilities).scatter(-1, chosen, 1.0)
        load = picked.where(valid, 0).sum(1) / moe.top_k  # [batch, experts]
        preference = probabilities.where(valid, 0).sum(1) / valid.sum(1).clamp(min=1)
        loss = moe.experts * (load * preference).sum() / layers
        batch.add_loss(loss * moe.balance_weight / self.mesh.tp.size)  # the ranks' gradients add up
        totals = torch.cat([load.amax(1).sum()[None], load.sum(0)]) / layers
        for name, total in zip(self.statistics, [loss, *totals], strict=True):
            batch.record(name, total)
