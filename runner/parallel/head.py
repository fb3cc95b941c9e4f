"""The output projection and the cross-entropy, fused so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.kernels.matmul import add_weight_gradient, linear, matmul
from runner.parallel.batch import IGNORE
from runner.parallel.collectives import copy_to_tp_region
from runner.parallel.initial import Initial
from runner.parallel.mesh import Group, Mesh
from runner.parallel.placement import parameter

# Logits in one chunk. Each chunk reads the whole weight, so smaller ones save memory but cost time.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28, "meta": 1 << 28}
MIN_CHUNK_TOKENS = 256
# A chunk's gradients are summed before any loss scale applies, and must stay below 65,504.
MAX_FP16_CHUNK_TOKENS = 2048
# Tensor cores are several times slower on a vocabulary that isn't a multiple of this.
GPU_ALIGNMENT = 64


class VocabParallelHead(nn.Module):
    """Scores over a vocabulary that is split like that of `VocabParallelEmbedding`."""

    __call__: Callable[..., Tensor]

    def __init__(self, vocab_size: int, hidden: int, mesh: Mesh, *, std: float = 0.02) -> None:
        super().__init__()
        self.mesh, self.vocab_size = mesh, vocab_size
        self.ids = mesh.tp.share(vocab_size)
        self.weight = parameter(vocab_size, hidden, initial=Initial(std=std), split=(0, mesh.tp))

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        """The cross-entropy summed over the valid `labels` or, without labels, all the logits."""
        x = copy_to_tp_region(x, self.mesh)
        if labels is None:
            return self._logits(x)
        learning = torch.is_grad_enabled()
        loss: Tensor = _CrossEntropy.apply(
            x.flatten(0, -2), self.weight, labels.flatten(), self, learning
        )
        return loss

    def _logits(self, x: Tensor) -> Tensor:
        mine = linear(x, self.weight).float()
        if self.mesh.tp.size == 1:
            return mine
        return self.mesh.tp.all_reduce_(
            F.pad(mine, (self.ids.start, self.vocab_size - self.ids.stop))
        )


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients in forward, while each chunk's logits are still at hand."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, head: VocabParallelHead, learning: bool
    ) -> Tensor:
        ids, tp = head.ids, head.mesh.tp
        grad_x = torch.empty_like(x) if learning and ctx.needs_input_grad[0] else None
        grad_weight = None
        padding = -len(ids) % GPU_ALIGNMENT if x.is_cuda else 0
        weight = F.pad(weight.to(x.dtype), (0, 0, 0, padding)) if padding else weight.to(x.dtype)
        # Ranks must cut the same chunks, though their parts of the vocabulary may differ by one.
        size = max(
            MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(x.device.type, 0) * tp.size // head.vocab_size
        )
        if x.dtype == torch.float16:
            size = min(size, MAX_FP16_CHUNK_TOKENS)
        loss = torch.zeros((), device=x.device)
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            logits = matmul(x[rows], weight.T).float()
            logits[:, len(ids) :] = -torch.inf
            loss += _softmax_loss_(logits, labels[rows], ids, tp)
            grad_logits = logits.to(x.dtype)
            if grad_x is not None:
                grad_x[rows] = matmul(grad_logits, weight)
            if learning and ctx.needs_input_grad[1]:
                grad_weight = add_weight_gradient(grad_weight, grad_logits, x[rows])
            del logits, grad_logits  # so that the next chunk's take their place
        ctx.grads = grad_x, None if grad_weight is None else grad_weight[: len(ids)].contiguous()
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad if grad is None else grad.mul_(scale) for grad in grads), *[None] * 3


def _softmax_loss_(logits: Tensor, labels: Tensor, ids: range, tp: Group) -> Tensor:
    """The summed loss of `logits`, [tokens, this rank's ids], which become its gradient."""
    valid = (labels != IGNORE)[:, None]
    mine = ((labels >= ids.start) & (labels < ids.stop))[:, None]
    columns = (labels[:, None] - ids.start) * mine
    target = logits.gather(1, columns) * mine
    peak = logits.amax(1, keepdim=True)
    total = logits.sub_(peak).exp_().sum(1, keepdim=True)
    # One exchange carries both: [ranks, tokens, 1] each.
    log_totals, targets = torch.stack(tp.all_gather(torch.stack([peak + total.log(), target])), 1)
    log_total = log_totals.logsumexp(0)
    logits.mul_((peak - log_total).exp() * valid).scatter_add_(1, columns, -mine.float())
    return torch.sum((log_total - targets.sum(0)) * valid)
