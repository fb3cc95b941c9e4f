"""The output projection and the cross-entropy, fused so that the full logits are never in fp32."""

from collections.abc import Callable
from typing import Any, cast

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
from runner.parallel.batch import Batch
from runner.parallel.collectives import copy_to_tp_region
from runner.parallel.initial import Initial
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter
from runner.parallel.softmax_loss import CompiledSoftmaxLoss, SoftmaxLoss, capped

# Logits in one chunk. Each chunk reads the whole weight, so smaller ones save memory but cost time.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28, "meta": 1 << 28}
MIN_CHUNK_TOKENS = 256
# Tensor cores are several times slower on a vocabulary that isn't a multiple of this.
GPU_ALIGNMENT = 64


class VocabParallelHead(nn.Module):
    """Logits over a vocabulary that is split like that of `VocabParallelEmbedding`."""

    __call__: Callable[..., Tensor]

    def __init__(
        self,
        vocab_size: int,
        hidden: int,
        mesh: Mesh,
        *,
        std: float = 0.02,
        logit_cap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__()
        self.mesh, self.vocab_size, initial = mesh, vocab_size, Initial(std=std)
        self.ids = mesh.tp.share(vocab_size)
        self.weight = parameter(
            vocab_size, hidden, initial=initial, split=(0, mesh.tp), matmul=True
        )
        self.softmax_loss_ = SoftmaxLoss(logit_cap, z_loss)
        self.statistics = ["train/z_loss"] if z_loss else []

    def forward(self, x: Tensor, labels: Tensor | None, batch: Batch | None = None) -> Tensor:
        """The cross-entropy summed over the valid `labels` or, without labels, all the logits.

        The z-loss is part of the result's gradient but not of its value. `batch` records it.
        """
        if (dtype := compute_weight(self.weight).dtype).itemsize == 2:
            x = x.to(dtype)  # under autocast, PyTorch's own norms return fp32
        x = copy_to_tp_region(x, self.mesh)
        if labels is None:
            return self._logits(x)
        learning = torch.is_grad_enabled()
        losses = _CrossEntropy.apply(
            x.flatten(0, -2), self.weight, labels.flatten(), self, learning
        )
        if batch is not None and self.statistics:
            batch.record("train/z_loss", losses[1])
        return cast(Tensor, losses[0])

    def compile_loss(self) -> None:
        self.softmax_loss_ = CompiledSoftmaxLoss(
            self.softmax_loss_.cap, self.softmax_loss_.z_weight
        )

    def _logits(self, x: Tensor) -> Tensor:
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        weight = self.weight if learns else compute_weight(self.weight)
        packed = cpu.packed_linear(x, weight, None)
        mine = (F.linear(x, weight.to(x.dtype)) if packed is None else packed).float()
        mine = capped(mine, self.softmax_loss_.cap)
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
    ) -> tuple[Tensor, ...]:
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
        step = max(size, len(x)) if keeps_logits else size
        losses = torch.zeros(1 + len(head.statistics), device=x.device)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            logits = matmul(x[rows], matrix.T)
            for chunk, targets in zip(logits.split(size), labels[rows].split(size), strict=True):
                losses += head.softmax_loss_([chunk], [ids], targets, tp)
            if grad_x is not None:
                grad_x[rows] = matmul(logits, matrix)
            if keeps_logits:
                kept = logits[:, : len(ids)]
            elif kept is not None:
                add_weight_gradient_(kept, logits[:, : len(ids)], x[rows])
            del logits, chunk  # so that the next chunk's take their place
        ctx.weight, ctx.kept = weight, (grad_x, kept, x.detach() if keeps_logits else None)
        return tuple(loss.detach() for loss in losses)

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad_x, kept, x), ctx.kept, total = ctx.kept, None, main_grad(ctx.weight)
        if x is not None:
            into = new_gradient(ctx.weight) if total is None else total
            kept = add_weight_gradient_(into, kept, x * scale)
        elif kept is not None:
            kept = kept.mul_(scale) if total is None else total.addcmul_(kept, scale)
        grad_weight = kept if total is None else None
        return None if grad_x is None else grad_x.mul_(scale), grad_weight, None, None, None
