"""A mixture of experts in place of an MLP. It is dropless: experts have no capacity limit.

Each token's output is the weighted sum of its `top_k` experts' outputs, plus that of the shared
experts. `nn/experts.py` routes the tokens and moves them between ranks.
"""

import torch
from torch import Tensor

from runner.config.model import LayerConfig
from runner.distributed.mesh import Mesh
from runner.kernels.grouped_matmul import has_grouped_kernel
from runner.models.mlp import ACTIVATIONS, Mlp, residual_std
from runner.nn.batch import IGNORE, Batch
from runner.nn.context import sum_over_cp
from runner.nn.experts import Ends, ExpertLinear, Router, dispatch
from runner.nn.layer import Layer

LEAST_TOTAL = 1e-20  # added to a sum of sigmoids, all of which may be 0


class MixtureOfExperts(Layer):
    """The routed experts are one tensor-parallel region, in which every rank routes alike."""

    def __init__(self, config: LayerConfig, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.mesh, moe = config, mesh, config.moe
        experts, hidden, width = moe.experts, config.hidden, config.expert_width

        def linear(outputs: int, inputs: int, split: int, std: float) -> ExpertLinear:
            return ExpertLinear(experts, outputs, inputs, split, mesh, bias=config.bias, std=std)

        self.activation = mesh.numerics.element_wise(ACTIVATIONS[config.activation])
        self.router = Router(moe, hidden, std=config.init_std)
        self.gate = linear(width, hidden, 1, config.init_std) if config.gated else None
        self.up = linear(width, hidden, 1, config.init_std)
        self.down = linear(hidden, width, 2, residual_std(config))
        # Several shared experts add up to one MLP of their total width.
        shared = config.model_copy(update={"ffn_hidden": moe.shared_experts * width})
        self.shared = Mlp(shared, mesh) if moe.shared_experts else None
        self.routed_layers = config.layers - len(moe.dense_indices)
        loads = [f"moe/load/{expert}" for expert in range(experts)]
        self.statistics = ["moe/balance_loss", "moe/max_load", *loads]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        inputs, owners = self.mesh.numerics.enter_region(x), [self.router, *self._linears()]
        routed = self.mesh.numerics.reduce_slices(self._route, inputs, batch, owners=owners)
        return routed if self.shared is None else routed + self.shared(x, batch)

    def cost(self, length: int) -> float:
        config, moe = self.config, self.config.moe
        expert = (3 if config.gated else 2) * config.expert_width
        return config.hidden * (moe.experts + (moe.top_k + moe.shared_experts) * expert)

    def _route(self, x: Tensor, batch: Batch) -> Tensor:
        """This tp rank's partial result."""
        moe, (probabilities, chosen) = self.config.moe, self.router(x, batch)
        weights = probabilities.gather(-1, chosen)  # [batch, sequence, top_k]
        if moe.normalizes:
            weights = self._normalized(weights)
        if moe.scale != 1:
            weights = weights * moe.scale
        if self.training and batch.labels is not None:
            self._balance(probabilities, chosen, batch.labels != IGNORE, batch)
        # The grouped kernel chooses its tiles by all of a rank's experts, and so by the layout.
        grouped = has_grouped_kernel(x, self.up.weight) and not self.mesh.numerics.layout_invariant
        outputs = dispatch(x, chosen, self._experts, moe.experts, self.mesh, ends_on_device=grouped)
        result: Tensor = (outputs * weights[..., None]).sum(-2).to(x.dtype)
        return result

    def _normalized(self, weights: Tensor) -> Tensor:
        total = weights.sum(-1, keepdim=True)
        return weights / (total + LEAST_TOTAL if self.config.moe.scoring == "sigmoid" else total)

    def _linears(self) -> list[ExpertLinear]:
        return [linear for linear in (self.gate, self.up, self.down) if linear is not None]

    def _experts(self, x: Tensor, ends: Ends) -> Tensor:
        if self.mesh.ep.size == 1 or not self.mesh.numerics.layout_invariant:
            return self._mlp(x, ends)
        with self.mesh.numerics.separate_uses(self._linears()):  # for each sender's micro-batch
            return self._mlp(x, ends)

    def _mlp(self, x: Tensor, ends: Ends) -> Tensor:
        up = self.up(x, ends)
        y = self.activation(up) if self.gate is None else self.activation(self.gate(x, ends)) * up
        return self.down(y, ends)

    def _balance(self, probabilities: Tensor, chosen: Tensor, valid: Tensor, batch: Batch) -> None:
        """The Switch Transformer's load-balancing loss for each sequence: 1 for an even load."""
        moe, layers = self.config.moe, self.routed_layers
        valid = valid[..., None]
        if moe.scoring == "sigmoid":
            probabilities = self._normalized(probabilities)
        picked = torch.zeros_like(probabilities).scatter(-1, chosen, 1.0)
        counts = picked.where(valid, 0).sum(1)  # [batch, experts]
        self.router.count_load(counts, batch)
        # Under cp the load is that of whole sequences, and each rank adds its tokens' preference.
        counts = sum_over_cp(counts, batch, self.mesh)
        load, tokens = counts / moe.top_k, counts.sum(1, keepdim=True) / moe.top_k
        preference = probabilities.where(valid, 0).sum(1) / tokens.clamp(min=1)
        loss = moe.experts * (load * preference).sum() / layers
        if moe.balance != "bias":  # divided by tp, as the ranks' gradients add up
            batch.add_loss(loss * moe.balance_weight / self.mesh.numerics.slices)
        totals = torch.cat([load.amax(1).sum()[None], load.sum(0)]) / (layers * self.mesh.cp.size)
        for name, total in zip(self.statistics, [loss, *totals], strict=True):
            batch.record(name, total)
