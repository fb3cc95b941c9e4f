"""The output projection and the cross-entropy, fused so that the full logits are never in fp32.

The cross-entropy of logits that are split by vocabulary, with its gradient in their place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.distributed.mesh import Group, Mesh
from runner.kernels import cpu
from runner.kernels.matmul import (
    add_weight_gradient_,
    compute_weight,
    main_grad,
    matmul,
    new_gradient,
    weight_gradient,
)
from runner.kernels.reproducible import standalone
from runner.nn.batch import IGNORE, Batch
from runner.nn.layers import TokenTable
from runner.nn.linear import parallel_linear


@dataclass(frozen=True)
class SoftmaxLoss:
    """It works in place, which in eager mode takes the fewest passes and the fewest fp32 copies."""

    cap: float | None = None  # logits become cap × tanh(logits / cap)
    z_weight: float = 0.0  # of the z-loss, the square of each token's log-sum-exp

    def __call__(
        self, parts: Sequence[Tensor], ids: Sequence[range], labels: Tensor, tp: Group
    ) -> Tensor:
        """Return the summed cross-entropy and z-loss, and overwrite `parts` with their gradient.

        `parts` are this rank's logits, each [tokens, its `ids` and then any padding].
        """
        statistics, kept = [], []
        for logits, own in zip(parts, ids, strict=True):
            scores, slope = logits.float(), None
            if self.cap is not None:
                slope = 1 - scores.div_(self.cap).tanh_().square()
                scores.mul_(self.cap)
            scores[:, len(own) :] = -torch.inf
            mine, columns = _own_labels(labels, own.start, own.stop)
            target = scores.gather(1, columns) * mine
            peak = scores.amax(1, keepdim=True)
            total = scores.sub_(peak).exp_().sum(1, keepdim=True)
            statistics.append(torch.stack([peak + total.log(), target]))
            kept.append((logits, scores, slope, peak, mine, columns))
        losses, log_total, weights = self._combine(statistics, labels, tp)
        for logits, scores, slope, peak, mine, columns in kept:
            scores.mul_((peak - log_total).exp() * weights).scatter_add_(1, columns, -mine.float())
            logits.copy_(scores if slope is None else scores.mul_(slope))
        return losses

    def by_token(
        self, parts: Sequence[Tensor], ids: Sequence[range], labels: Tensor, tp: Group
    ) -> Tensor:
        """Each token's cross-entropy, which is zero without a label. `parts` stay as they are."""
        statistics = [
            _statistics(logits, labels, own.start, own.stop, self.cap)
            for logits, own in zip(parts, ids, strict=True)
        ]
        log_total, target = _over_vocabulary(statistics, tp)
        return (log_total - target)[:, 0] * (labels != IGNORE)

    def _combine(
        self, statistics: list[Tensor], labels: Tensor, tp: Group
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From each part's log-sum-exps and labels' logits: both losses, the whole log-sum-exps,
        and the factor of each token's probabilities in its gradient."""
        log_total, target = _over_vocabulary(statistics, tp)
        valid = (labels != IGNORE)[:, None]
        entropy = torch.sum((log_total - target) * valid)
        if not self.z_weight:
            return entropy[None], log_total, valid
        z_loss = self.z_weight * torch.sum(log_total.square() * valid)
        weights = (1 + 2 * self.z_weight * log_total) * valid
        return torch.stack([entropy, z_loss]), log_total, weights


class CompiledSoftmaxLoss(SoftmaxLoss):
    """The same as two fused kernels, on either side of the all-gather, with no fp32 copy."""

    def __init__(self, cap: float | None, z_weight: float) -> None:
        super().__init__(cap, z_weight)
        self.statistics, self.gradient_ = torch.compile(_statistics), torch.compile(_gradient_)

    def __call__(
        self, parts: Sequence[Tensor], ids: Sequence[range], labels: Tensor, tp: Group
    ) -> Tensor:
        (logits,), (own,) = (part.detach() for part in parts), ids
        statistics = self.statistics(logits, labels, own.start, own.stop, self.cap)
        losses, log_total, weights = self._combine([statistics], labels, tp)
        self.gradient_(logits, labels, log_total, weights, own.start, own.stop, self.cap)
        return losses


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def _over_vocabulary(statistics: list[Tensor], tp: Group) -> tuple[Tensor, Tensor]:
    """Each token's log-sum-exp and its label's logit, from those of every rank's parts."""
    gathered = tp.all_gather_stacked(torch.stack(statistics)).flatten(0, 1)
    log_totals, targets = gathered.unbind(1)
    return log_totals.logsumexp(0), targets.sum(0)


def _statistics(logits: Tensor, labels: Tensor, start: int, stop: int, cap: float | None) -> Tensor:
    mine, columns = _own_labels(labels, start, stop)
    scores = capped(logits.float(), cap)
    if logits.size(1) > stop - start:  # a mask, as rows of an odd length can't be loaded in vectors
        is_id = torch.arange(logits.size(1), device=logits.device) < stop - start
        scores = scores.where(is_id, -torch.inf)
    log_total = scores.logsumexp(1, keepdim=True)
    return torch.stack([log_total, capped(logits.gather(1, columns).float(), cap) * mine])


def _gradient_(
    logits: Tensor,
    labels: Tensor,
    log_total: Tensor,
    weights: Tensor,
    start: int,
    stop: int,
    cap: float | None,
) -> None:
    ids = torch.arange(start, start + logits.size(1), device=logits.device)
    scores = capped(logits.float(), cap)
    gradient = (scores - log_total).exp() * weights - (ids == labels[:, None]).float()
    if cap is not None:
        gradient = gradient * (1 - (scores / cap).square())
    logits.copy_(torch.where((labels != IGNORE)[:, None] & (ids < stop), gradient, 0))


def _own_labels(labels: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Whether this part holds each label's logit, and in which column. Both are [tokens, 1]."""
    mine = ((labels >= start) & (labels < stop))[:, None]
    return mine, (labels[:, None] - start) * mine


# Logits in one chunk. Each chunk reads the whole weight, so smaller ones save memory but cost time.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28, "meta": 1 << 28}
MIN_CHUNK_TOKENS = 256
# Tensor cores are several times slower on a vocabulary that isn't a multiple of the first. Such a
# one is padded to a multiple of the second, which also fills their tiles.
GPU_ALIGNMENT, GPU_PADDING = 8, 64


class VocabParallelHead(TokenTable):
    """Logits over a vocabulary that is split like that of `VocabParallelEmbedding`."""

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
        super().__init__(vocab_size, hidden, mesh, std=std)
        self.softmax_loss_ = SoftmaxLoss(logit_cap, z_loss)
        self.statistics = ["train/z_loss"] if z_loss else []

    def forward(self, x: Tensor, labels: Tensor | None, batch: Batch | None = None) -> Tensor:
        """The cross-entropy summed over the valid `labels` or, without labels, all the logits.

        The z-loss is part of the result's gradient but not of its value. `batch` records it.
        If `batch.loss_by_token`, the result has the shape of `labels`, and no gradient.
        """
        return self.mesh.numerics.self_sliced(self._forward, x, labels, batch)

    def prepack(self, dtype: torch.dtype) -> None:
        cpu.pack(self.weight, dtype)

    def compile_loss(self) -> None:
        self.softmax_loss_ = CompiledSoftmaxLoss(
            self.softmax_loss_.cap, self.softmax_loss_.z_weight
        )

    def _forward(self, x: Tensor, labels: Tensor | None, batch: Batch | None) -> Tensor:
        if (dtype := compute_weight(self.weight).dtype).itemsize == 2:
            x = x.to(dtype)  # under autocast, PyTorch's own norms return fp32
        offsets = None if self.row_offsets is None else self.row_offsets.of_logits(self, x)
        x = self.mesh.numerics.enter_region(x)
        if labels is None:
            return capped(self._logits(x, offsets), self.softmax_loss_.cap)
        x, offsets = x.flatten(0, -2), None if offsets is None else offsets.flatten(0, -2)
        if batch is not None and batch.loss_by_token:
            return self._token_losses(x, offsets, labels.flatten()).view(labels.shape)
        learning = torch.is_grad_enabled()
        losses = _CrossEntropy.apply(x, self.weight, offsets, labels.flatten(), self, learning)
        if batch is not None and self.statistics:
            batch.record("train/z_loss", losses[1])
        return cast(Tensor, losses[0])

    def slices(self, x: Tensor) -> tuple[list[range], list[Tensor]]:
        """The ids and the matrix of each slice of this rank's part of the vocabulary.

        A matrix may end in rows of padding.
        """
        ids = self.mesh.numerics.own_slices(self.vocab_size)
        matrices = self.mesh.numerics.split_rows(compute_weight(self.weight), ids)
        return ids, [_padded(matrix.to(x.dtype)) for matrix in matrices]

    def add_offsets_(self, parts: list[Tensor], ids: list[range], offsets: Tensor) -> None:
        """Add what `row_offsets` gave to the logits of each of this rank's slices."""
        assert self.row_offsets is not None
        for logits, own in zip(parts, ids, strict=True):
            trained, columns = self.row_offsets.among(own)
            logits.index_add_(-1, columns, offsets[..., trained].to(logits.dtype))

    def chunk_size(self, device: torch.device) -> int:
        tp = 1 if self.mesh.numerics.layout_invariant else self.mesh.tp.size
        return chunk_tokens(self.vocab_size, tp, device.type)

    @torch.no_grad()
    def _token_losses(self, x: Tensor, offsets: Tensor | None, labels: Tensor) -> Tensor:
        (ids, matrices), losses = self.slices(x), []
        size = self.chunk_size(x.device)
        for rows in (slice(start, start + size) for start in range(0, len(x) or 1, size)):
            logits = [matmul(x[rows], matrix.T) for matrix in matrices]
            if offsets is not None:
                self.add_offsets_(logits, ids, offsets[rows])
            losses.append(self.softmax_loss_.by_token(logits, ids, labels[rows], self.mesh.tp))
        return torch.cat(losses)

    def _logits(self, x: Tensor, offsets: Tensor | None) -> Tensor:
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        weight = self.weight if learns else compute_weight(self.weight)
        if self.mesh.numerics.layout_invariant:
            mine = parallel_linear(x, [self.weight], None, self.mesh, row=False)
        elif (packed := cpu.packed_linear(x, weight, None)) is not None:
            mine = packed
        elif learns:  # when decoding, padding would cost more than it saves
            mine = F.linear(x, _padded(weight.to(x.dtype)))[..., : len(weight)]
        else:
            mine = F.linear(x, weight.to(x.dtype))
        if offsets is not None:
            self.add_offsets_([mine], [self.ids], offsets)
        if self.mesh.numerics.slices == 1:
            return mine.float()
        padded = F.pad(mine.float(), (self.ids.start, self.vocab_size - self.ids.stop))
        return self.mesh.tp.all_reduce_(padded)


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients in forward, while each chunk's logits are still at hand.

    Their scale is known only in backward. So for the weight it keeps whichever is smaller: its
    unscaled gradient, or the logits' gradient, which one matmul then adds to `main_grad`.
    A padded vocabulary stays padded in every matmul, and its padding's gradient is zero.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        labels: Tensor,
        head: VocabParallelHead,
        learning: bool,
    ) -> tuple[Tensor, ...]:
        mesh = head.mesh
        for_x, for_weight = (learning and needed for needed in ctx.needs_input_grad[:2])
        # In fp16, scaling `x` in place of the result could overflow.
        keeps_logits = (
            for_weight and len(x) * x.itemsize <= x.size(1) * 4 and x.dtype != torch.float16
        )
        ids, matrices = head.slices(x)
        ctx.weight, ctx.widths = weight, [len(own) for own in ids]
        grad_x = torch.empty_like(x) if for_x else None
        grad_offsets = torch.zeros_like(offsets) if learning and offsets is not None else None
        kept = list(map(new_gradient, matrices)) if for_weight and not keeps_logits else []
        size = head.chunk_size(x.device)
        step = max(size, len(x)) if keeps_logits else size
        losses = torch.zeros(1 + len(head.statistics), device=x.device)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            logits = [matmul(x[rows], matrix.T) for matrix in matrices]
            if offsets is not None:
                head.add_offsets_(logits, ids, offsets[rows])
            for targets, *chunk in zip(
                *(t.split(size) for t in (labels[rows], *logits)), strict=True
            ):
                losses += head.softmax_loss_(chunk, ids, targets, mesh.tp)
            if grad_offsets is not None and head.row_offsets is not None:
                for index, (trained, columns) in enumerate(map(head.row_offsets.among, ids)):
                    grad_offsets[rows, trained] = logits[index][:, columns]
            if grad_x is not None:
                grad_x[rows] = mesh.numerics.input_gradient(map(matmul, logits, matrices))
            if keeps_logits:
                kept = logits
            else:
                for index, total in enumerate(kept):
                    add_weight_gradient_(total, logits[index], x[rows])
            del logits, chunk  # so that the next chunk's take their place
        ctx.kept = grad_x, grad_offsets, kept, x.detach() if keeps_logits else None
        return tuple(loss.detach() for loss in losses)

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (grad_x, grad_offsets, kept, x), ctx.kept = ctx.kept, None
        total, returned = main_grad(ctx.weight), None
        if kept and x is None:
            kept = [part[:width] for part, width in zip(kept, ctx.widths, strict=True)]
        if kept and total is None and x is None:
            returned = standalone(*kept).mul_(scale)
        elif kept:
            if total is None:
                total = returned = new_gradient(ctx.weight)
            for into, part, width in zip(total.split(ctx.widths), kept, ctx.widths, strict=True):
                if x is None:
                    into.addcmul_(part, scale)
                elif part.size(1) > width:
                    into.add_(weight_gradient(part, x * scale)[:width])
                else:
                    add_weight_gradient_(into, part, x * scale)
        grad_x, grad_offsets = (g if g is None else g.mul_(scale) for g in (grad_x, grad_offsets))
        return grad_x, returned, grad_offsets, None, None, None


def chunk_tokens(vocab_size: int, tp: int, device_type: str) -> int:
    """The tokens in a chunk. It is the same on all tp ranks, whose parts may differ by one id.

    For a GPU it is a power of two, which suits its tiles and divides the usual micro-batches.
    """
    tokens = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(device_type, 0) * tp // vocab_size)
    return tokens if device_type == "cpu" else 1 << (tokens.bit_length() - 1)


def _padded(weight: Tensor) -> Tensor:
    if weight.is_cuda and len(weight) % GPU_ALIGNMENT:
        return F.pad(weight, (0, 0, 0, -len(weight) % GPU_PADDING))
    return weight
