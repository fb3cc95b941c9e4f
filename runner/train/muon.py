"""Muon: each hidden matrix moves along its momentum, orthogonalized. AdamW updates the rest."""

import functools
from typing import Any, cast

import torch
from torch import Tensor

from runner.config.optim import MuonConfig
from runner.distributed.whole_matrices import WholeMatrices
from runner.kernels.matmul import autocast
from runner.kernels.threaded_operators import threaded_operators

COEFFICIENTS = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic, as in `torch.optim.Muon`
SMALLEST_NORM = 1e-7
UPDATE_RMS = 0.2  # about that of AdamW's updates, so that its learning rates carry over


class Muon(torch.optim.AdamW):
    """The momentum is sharded like the weights. Only `orthogonalize` needs whole matrices."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        config: MuonConfig,
        matrices: WholeMatrices,
        **adamw_settings: Any,
    ) -> None:
        super().__init__(groups, **adamw_settings)
        self.config, self.matrices = config, matrices
        for weight in matrices.parameters:
            self._momentum(weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """AdamW's own method expects a step count in every parameter's state."""
        torch.optim.Optimizer.__setstate__(self, state)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """It overwrites the hidden matrices' gradients."""
        updates = {weight: cast(Tensor, weight.grad) for weight in self.matrices.parameters}
        for weight in updates:
            weight.grad = None  # so that AdamW passes over it
        super().step()
        if updates:
            self._step_matrices(updates)

    def _step_matrices(self, updates: dict[Tensor, Tensor]) -> None:
        config, grads = self.config, list(updates.values())
        momenta = [self._momentum(weight) for weight in updates]
        torch._foreach_lerp_(momenta, grads, 1 - config.momentum)
        if config.nesterov:
            torch._foreach_lerp_(grads, momenta, config.momentum)
        else:
            torch._foreach_copy_(grads, momenta)
        with threaded_operators():
            self.matrices.map_(
                functools.partial(orthogonalize, iterations=config.iterations), grads
            )
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight in updates]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, [updates[w] for w in weights], alpha=-group["lr"])

    def _momentum(self, weight: Tensor) -> Tensor:
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        momentum: Tensor = state["momentum_buffer"]
        return momentum


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """Bring each matrix's singular values near one another by Newton-Schulz iterations.

    `matrices` is [matrices, rows, columns], and is overwritten. Each result's RMS is about 0.2.
    """
    a, b, c = COEFFICIENTS
    rows, columns = matrices.shape[1:]
    # Row by row first: on a CPU, one long sum loses several digits.
    norms = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    x = matrices.div_(norms.norm(dim=1, keepdim=True).clamp_(min=SMALLEST_NORM))
    is_tall = rows > columns  # the Gram matrix is taken along the shorter side
    with autocast(x.dtype, x.device):
        for _ in range(iterations):
            gram = x.mT @ x if is_tall else x @ x.mT
            gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, *((x, gram) if is_tall else (gram, x)), beta=a)
    return x.mul_(UPDATE_RMS * max(rows, columns) ** 0.5)
