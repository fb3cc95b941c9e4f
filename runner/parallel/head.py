"""The output projection and the cross-entropy, fused so that the full logits are never in fp32."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.kernels import cpu
from runner.kernels.matmul import (
    add_weight_gradient_,
    compute_weight,
    main_grad,
    matmul,
    new_gradient,
)
from runner.parallel.batch import IGNORE
from runner.parallel.collectives import copy_to_tp_region
from runner.parallel.initial import Initial
from runner.parallel.mesh import Group, Mesh
from runner.parallel.placement import parameter

# Logits in one chunk. Each chunk reads the whole weight, so smaller ones save memory but cost time.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28, "meta": 1 << 28}
MIN_CHUNK_TOKENS = 256
# Tensor cores are several times slower on a vocabulary that isn't a multiple of this.
GPU_ALIGNMENT = 64

# Takes logits [tokens, this rank's ids and padding], their labels, those ids and the tp group.
# Returns the summed loss, and overwrites the logits with its gradient.
SoftmaxLoss = Callable[[Tensor, Tensor, range, Group], Tensor]


class VocabParallelHead(nn.Module):
    """Logits over a vocabulary that is split like that of `VocabParallelEmbedding`."""

    __call__: Callable[..., Tensor]

    def __init__(self, vocab_size: int, hidden: int, mesh: Mesh, *, std: float = 0.02) -> None:
        super().__init__()
        self.mesh, self.vocab_size, initial = mesh, vocab_size, Initial(std=std)
        self.ids = mesh.tp.share(vocab_size)
        self.weight = parameter(
            vocab_size, hidden, initial=initial, split=(0, mesh.tp), matmul=True
        )
        self.softmax_loss_: SoftmaxLoss = _softmax_loss_

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        """The cross-entropy summed over the valid `labels` or, without labels, all the logits."""
        if (dtype := compute_weight(self.weight).dtype).itemsize == 2:
            x = x.to(dtype)  # under autocast, PyTorch's own norms return fp32
        x = copy_to_tp_region(x, self.mesh)
        if labels is None:
            return self._logits(x)
        learning = torch.is_grad_enabled()
        loss: Tensor = _CrossEntropy.apply(
            x.flatten(0, -2), self.weight, labels.flatten(), self, learning
        )
        return loss

    def compile_loss(self) -> None:
        self.softmax_loss_ = _CompiledSoftmaxLoss()

    def _logits(self, x: Tensor) -> Tensor:
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        weight = self.weight if learns else compute_weight(self.weight)
        packed = cpu.packed_linear(x, weight, None)
        mine = (F.linear(x, weight.to(x.dtype)) if packed is None else packed).float()
        if self.mesh.tp.size == 1:
            return mine
        padded = F.pad(mine, (self.ids.start, self.vocab_size - self.ids.stop))
        return self.mesh.tp.all_reduce_(padded)


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients in forward, while each chunk's logits are still at hand.

    Their scale is known only in backward. So for the weight it keeps whichever is smaller: its
    unscaled gradient, or the logits' gradient, which one matmul then adds to `main_grad`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, head: VocabParallelHead, learning: bool
    ) -> Tensor:
        ids, tp = head.ids, head.mesh.tp
        for_x, for_weight = (learning and needed for needed in ctx.needs_input_grad[:2])
        # In fp16, scaling `x` in place of the result could overflow.
        keeps_logits = (
            for_weight and len(x) * x.itemsize <= x.size(1) * 4 and x.dtype != torch.float16
        )
        grad_x = torch.empty_like(x) if for_x else None
        kept = new_gradient(weight) if for_weight and not keeps_logits else None
        matrix = compute_weight(weight).to(x.dtype)
        if padding := -len(ids) % GPU_ALIGNMENT if x.is_cuda else 0:
            matrix = F.pad(matrix, (0, 0, 0, padding))
        # Ranks must cut the same chunks, though their parts of the vocabulary may differ by one.
        size = max(
            MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(x.device.type, 0) * tp.size // head.vocab_size
        )
        step, loss = max(size, len(x)) if keeps_logits else size, torch.zeros((), device=x.device)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            logits = matmul(x[rows], matrix.T)
            for chunk, targets in zip(logits.split(size), labels[rows].split(size), strict=True):
                loss += head.softmax_loss_(chunk, targets, ids, tp)
            if grad_x is not None:
                grad_x[rows] = matmul(logits, matrix)
            if keeps_logits:
                kept = logits[:, : len(ids)]
            elif kept is not None:
                add_weight_gradient_(kept, logits[:, : len(ids)], x[rows])
            del logits, chunk  # so that the next chunk's take their place
        ctx.weight, ctx.kept = weight, (grad_x, kept, x.detach() if keeps_logits else None)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (grad_x, kept, x), ctx.kept, total = ctx.kept, None, main_grad(ctx.weight)
        if x is not None:
            into = new_gradient(ctx.weight) if total is None else total
            kept = add_weight_gradient_(into, kept, x * scale)
        elif kept is not None:
            kept = kept.mul_(scale) if total is None else total.addcmul_(kept, scale)
        grad_weight = kept if total is None else None
        return None if grad_x is None else grad_x.mul_(scale), grad_weight, None, None, None


def _softmax_loss_(logits: Tensor, labels: Tensor, ids: range, tp: Group) -> Tensor:
    """In place, which in eager mode takes the fewest passes and one fp32 copy at most."""
    scores = logits.float()
    scores[:, len(ids) :] = -torch.inf
    mine, columns = _own_labels(labels, ids.start, ids.stop)
    target = scores.gather(1, columns) * mine
    peak = scores.amax(1, keepdim=True)
    total = scores.sub_(peak).exp_().sum(1, keepdim=True)
    loss, log_total = _combine(torch.stack([peak + total.log(), target]), labels, tp)
    scores.mul_((peak - log_total).exp() * (labels != IGNORE)[:, None])
    logits.copy_(scores.scatter_add_(1, columns, -mine.float()))
    return loss


class _CompiledSoftmaxLoss:
    """The same as two fused kernels, on either side of the all-gather, with no fp32 copy."""

    def __init__(self) -> None:
        self.statistics, self.gradient_ = torch.compile(_statistics), torch.compile(_gradient_)

    def __call__(self, logits: Tensor, labels: Tensor, ids: range, tp: Group) -> Tensor:
        logits = logits.detach()
        loss, log_total = _combine(self.statistics(logits, labels, ids.start, ids.stop), labels, tp)
        self.gradient_(logits, labels, log_total, ids.start, ids.stop)
        return loss


def _statistics(logits: Tensor, labels: Tensor, start: int, stop: int) -> Tensor:
    mine, columns = _own_labels(labels, start, stop)
    log_total = logits[:, : stop - start].float().logsumexp(1, keepdim=True)
    return torch.stack([log_total, logits.gather(1, columns).float() * mine])


def _gradient_(logits: Tensor, labels: Tensor, log_total: Tensor, start: int, stop: int) -> None:
    ids = torch.arange(start, start + logits.size(1), device=logits.device)
    gradient = (logits.float() - log_total).exp() - (ids == labels[:, None]).float()
    logits.copy_(torch.where((labels != IGNORE)[:, None] & (ids < stop), gradient, 0))


def _own_labels(labels: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Whether this rank holds each label's logit, and in which column. Both are [tokens, 1]."""
    mine = ((labels >= start) & (labels < stop))[:, None]
    return mine, (labels[:, None] - start) * mine


def _combine(statistics: Tensor, labels: Tensor, tp: Group) -> tuple[Tensor, Tensor]:
    """From each rank's log-sum-exps and labels' logits, the loss and the whole log-sum-exps."""
    log_totals, targets = tp.all_gather_stacked(statistics).unbind(1)
    log_total = log_totals.logsumexp(0)
    return torch.sum((log_total - targets.sum(0)) * (labels != IGNORE)[:, None]), log_total
