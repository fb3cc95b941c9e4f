"""The output projection, fused with the softmax so that the whole logits never exist.

Each tp rank has a part of the vocabulary, and works on one chunk of tokens at a time:

    1. its logits, [chunk, own ids], are the chunk of x, [chunk, hidden], times its weight;
    2. the ranks all-gather two numbers per token: their log-sum-exp, and the label's logit;
    3. the logits are overwritten by their gradient, and two matmuls give those of x and the weight.

For the summed loss, all three happen in forward. For log-probabilities, whose tokens may each get
another gradient, backward repeats step 1 and then does step 3.

    head(x, labels)                  # [], the summed cross-entropy
    head(x, labels, log_probs=True)  # [batch, sequence]
    head(x, None)                    # [batch, sequence, vocabulary]: the logits after all, in fp32
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.distributed.groups import Group
from runner.distributed.mesh import Mesh
from runner.kernels import cpu
from runner.kernels.matmul import (
    MainGrad,
    add_weight_gradient_,
    compute_weight,
    gradient_target,
    main_grad,
    matmul,
    new_gradient,
    weight_gradient,
)
from runner.kernels.reproducible import standalone
from runner.nn.batch import IGNORE, Batch
from runner.nn.layers import TokenTable
from runner.nn.linear import parallel_linear

# Logits in one chunk. Each chunk reads the whole weight, so smaller ones save memory but cost time.
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28, "meta": 1 << 28}
MIN_CHUNK_TOKENS = 256
CPU_BLOCK_IDS = 2048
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
        self.softmax_loss_ = _SoftmaxLoss(logit_cap, z_loss)
        self.statistics = ["train/z_loss"] if z_loss else []

    def forward(
        self,
        x: Tensor,
        labels: Tensor | None,
        batch: Batch | None = None,
        log_probs: bool = False,
        temperature: float = 1.0,
    ) -> Tensor:
        """The cross-entropy summed over the valid `labels` or, without labels, all the logits.

        The z-loss is part of that sum's gradient but not of its value. `batch` records it.
        With `log_probs`: each label's log-probability, or 0 where it is `IGNORE`, and no z-loss.
        Only then does the `temperature` divide the logits.
        """
        return self.mesh.numerics.self_sliced(
            self._forward, x, labels, batch, log_probs, temperature
        )

    def prepack(self, dtype: torch.dtype) -> None:
        cpu.pack(self.weight, dtype)

    def cap_logits(self, cap: float | None) -> None:
        self.softmax_loss_ = type(self.softmax_loss_)(cap, self.softmax_loss_.z_weight)

    def compile_loss(self) -> None:
        self.softmax_loss_ = _CompiledSoftmaxLoss(
            self.softmax_loss_.cap, self.softmax_loss_.z_weight
        )

    def _forward(
        self,
        x: Tensor,
        labels: Tensor | None,
        batch: Batch | None,
        log_probs: bool,
        temperature: float,
    ) -> Tensor:
        if (dtype := compute_weight(self.weight).dtype).itemsize == 2:
            x = x.to(dtype)  # under autocast, PyTorch's own norms return fp32
        offsets = None if self.row_offsets is None else self.row_offsets.of_logits(self, x)
        x = self.mesh.numerics.enter_region(x)
        if labels is None:
            return capped(self._logits(x, offsets), self.softmax_loss_.cap)
        x, offsets = x.flatten(0, -2), None if offsets is None else offsets.flatten(0, -2)
        if log_probs:
            most = None if batch is None else batch.most_labels
            return self._log_probs(x, offsets, labels.flatten(), most, temperature).view_as(labels)
        learning = torch.is_grad_enabled()
        losses = _CrossEntropy.apply(x, self.weight, offsets, labels.flatten(), self, learning)
        if batch is not None and self.statistics:
            batch.record("train/z_loss", losses[1])
        return cast(Tensor, losses[0])

    def _log_probs(
        self,
        x: Tensor,
        offsets: Tensor | None,
        labels: Tensor,
        most: int | None,
        temperature: float,
    ) -> Tensor:
        """Given a bound on the labels, it projects only that many tokens, with no host sync."""
        if most is None or most >= len(labels):
            return cast(Tensor, _LogProbs.apply(x, self.weight, offsets, labels, self, temperature))
        rows = (labels == IGNORE).byte().argsort(stable=True)[: max(most, 1)]
        x, offsets = x.index_select(0, rows), None if offsets is None else offsets[rows]
        found = self._log_probs(x, offsets, labels[rows], None, temperature)
        return found.new_zeros(len(labels)).index_copy(0, rows, found)

    def add_offsets_(self, parts: list[Tensor], ids: list[range], offsets: Tensor) -> None:
        """Add what `row_offsets` gave to the logits of each of this rank's slices."""
        assert self.row_offsets is not None
        for logits, own in zip(parts, ids, strict=True):
            trained, columns = self.row_offsets.among(own)
            logits.index_add_(-1, columns, offsets[..., trained].to(logits.dtype))

    def _logits(self, x: Tensor, offsets: Tensor | None) -> Tensor:
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        weight = self.weight if learns else compute_weight(self.weight)
        if self.mesh.numerics.layout_invariant:
            mine = parallel_linear(x, [self.weight], None, self.mesh, row=False)
        elif (packed := cpu.packed_linear(x, weight, None)) is not None:
            mine = packed
        elif learns:  # when decoding, padding would cost more than it saves
            mine = F.linear(x, _padded(weight.to(x.dtype)))[..., : len(weight)]
        elif torch.is_grad_enabled():
            mine = F.linear(x, weight.to(x.dtype))
        else:
            mine = matmul(x, weight.T)
        if offsets is not None:
            self.add_offsets_([mine], [self.ids], offsets)
        if self.mesh.numerics.slices == 1:
            return mine.float()
        padded = F.pad(mine.float(), (self.ids.start, self.vocab_size - self.ids.stop))
        return self.mesh.tp.all_reduce_(padded)


def chunk_tokens(vocab_size: int, tp: int, device_type: str) -> int:
    """The tokens in a chunk. It is the same on all tp ranks, whose parts may differ by one id.

    For a GPU it is a power of two, which suits its tiles and divides the usual micro-batches.
    """
    tokens = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(device_type, 0) * tp // vocab_size)
    return tokens if device_type == "cpu" else 1 << (tokens.bit_length() - 1)


class LogitChunks:
    """Computes this rank's logits for some rows of `x` at a time, and what their gradient gives.

    Its part of the vocabulary is cut into the numerics' slices. Slice i has `ids[i]`, and its
    matrix may end in rows of padding, whose logits' gradient is zero.
    """

    def __init__(self, head: VocabParallelHead, x: Tensor, offsets: Tensor | None) -> None:
        self.head, self.x, self.offsets = head, x, offsets
        self.numerics = numerics = head.mesh.numerics
        self.ids = numerics.own_slices(head.vocab_size)
        matrices = numerics.split_rows(compute_weight(head.weight), self.ids)
        self.matrices = [_padded(matrix.to(x.dtype)) for matrix in matrices]
        tp = 1 if numerics.layout_invariant else head.mesh.tp.size
        self.size = chunk_tokens(head.vocab_size, tp, x.device.type)

    def rows(self, size: int) -> list[slice]:
        return [slice(start, start + size) for start in range(0, len(self.x), size)]

    def logits(self, rows: slice) -> list[Tensor]:
        parts = [matmul(self.x[rows], matrix.T) for matrix in self.matrices]
        if self.offsets is not None:
            self.head.add_offsets_(parts, self.ids, self.offsets[rows])
        return parts

    def input_gradients_(
        self, rows: slice, grads: list[Tensor], grad_x: Tensor | None, grad_offsets: Tensor | None
    ) -> None:
        """Fill those `rows` of `grad_x` and `grad_offsets`, from the gradients of their logits."""
        if grad_offsets is not None and self.head.row_offsets is not None:
            for grad, own in zip(grads, self.ids, strict=True):
                trained, columns = self.head.row_offsets.among(own)
                grad_offsets[rows, trained] = grad[:, columns]
        if grad_x is not None:
            grad_x[rows] = self.numerics.input_gradient(map(matmul, grads, self.matrices))


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients in forward, while each chunk's logits are still at hand.

    Their scale is known only in backward. So for the weight it keeps whichever is smaller: its
    unscaled gradient, or the logits' gradient, which one matmul then adds to `main_grad`.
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
        chunks = LogitChunks(head, x, offsets)
        for_x, for_weight = (learning and needed for needed in ctx.needs_input_grad[:2])
        # In fp16, scaling `x` in place of the result could overflow.
        keeps_logits = (
            for_weight and len(x) * x.itemsize <= x.size(1) * 4 and x.dtype != torch.float16
        )
        ctx.weight, ctx.widths = weight, [len(own) for own in chunks.ids]
        grad_x = torch.empty_like(x) if for_x else None
        grad_offsets = torch.zeros_like(offsets) if learning and offsets is not None else None
        kept = list(map(new_gradient, chunks.matrices)) if for_weight and not keeps_logits else []
        losses = torch.zeros(1 + len(head.statistics), device=x.device)
        for rows in chunks.rows(max(chunks.size, len(x)) if keeps_logits else chunks.size):
            logits = chunks.logits(rows)
            for targets, *chunk in zip(
                *(t.split(chunks.size) for t in (labels[rows], *logits)), strict=True
            ):
                losses += head.softmax_loss_(chunk, chunks.ids, targets, head.mesh.tp)
            chunks.input_gradients_(rows, logits, grad_x, grad_offsets)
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
        returned = None
        if kept and x is None:
            kept = [part[:width] for part, width in zip(kept, ctx.widths, strict=True)]
        if kept and x is None and main_grad(ctx.weight) is None:
            returned = standalone(*kept).mul_(scale)
        elif kept:
            total, returned = gradient_target(ctx.weight)
            for into, part, width in zip(total.split(ctx.widths), kept, ctx.widths, strict=True):
                if x is None:
                    into.addcmul_(part, scale)
                else:
                    _add_unpadded_gradient_(into, width, part, x * scale)
        grad_x, grad_offsets = (g if g is None else g.mul_(scale) for g in (grad_x, grad_offsets))
        return grad_x, returned, grad_offsets, None, None, None


class _LogProbs(torch.autograd.Function):
    """Saves one number for each token, its log-sum-exp, and recomputes the logits in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        labels: Tensor,
        head: VocabParallelHead,
        temperature: float,
    ) -> Tensor:
        chunks, softmax = LogitChunks(head, x, offsets), head.softmax_loss_
        log_totals, targets = torch.empty(2, len(x), 1, dtype=torch.float32, device=x.device)
        for rows in chunks.rows(chunks.size):
            statistics = [
                softmax.statistics_(logits, labels[rows], own, temperature)
                for logits, own in zip(chunks.logits(rows), chunks.ids, strict=True)
            ]
            log_totals[rows], targets[rows] = _over_vocabulary(statistics, head.mesh.tp)
        ctx.head, ctx.weight, ctx.temperature = head, weight, temperature
        ctx.save_for_backward(x, offsets, labels, log_totals)
        return cast(Tensor, (targets - log_totals)[:, 0] * (labels != IGNORE))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, offsets, labels, log_totals = ctx.saved_tensors
        chunks, softmax = LogitChunks(ctx.head, x, offsets), ctx.head.softmax_loss_
        scales = (grad * (labels != IGNORE))[:, None]
        for_x, for_weight, for_offsets = ctx.needs_input_grad[:3]
        grad_x = torch.empty_like(x) if for_x else None
        grad_offsets = torch.zeros_like(offsets) if for_offsets else None
        total, returned = gradient_target(ctx.weight) if for_weight else (None, None)
        widths = [len(own) for own in chunks.ids]
        for rows in chunks.rows(chunks.size):
            logits = chunks.logits(rows)
            for part, own in zip(logits, chunks.ids, strict=True):
                per_token = labels[rows], log_totals[rows], scales[rows]
                softmax.log_prob_gradient_(part, *per_token, own, ctx.temperature)
            chunks.input_gradients_(rows, logits, grad_x, grad_offsets)
            if total is not None:
                for into, width, part in zip(total.split(widths), widths, logits, strict=True):
                    _add_gradient_in_blocks_(into, width, part, x[rows])
            del logits, part  # so that the next chunk's take their place
        return grad_x, returned, grad_offsets, None, None, None


def _add_gradient_in_blocks_(total: MainGrad, width: int, grad: Tensor, x: Tensor) -> None:
    """On a CPU, a product of the weight's size would fragment the heap between varying shapes."""
    if not (x.is_cpu and isinstance(total, Tensor)):
        return _add_unpadded_gradient_(total, width, grad, x)
    for into, part in zip(
        total.split(CPU_BLOCK_IDS), grad[:, :width].split(CPU_BLOCK_IDS, 1), strict=True
    ):
        add_weight_gradient_(into, part.contiguous(), x)
    return None


def _add_unpadded_gradient_(total: MainGrad, width: int, grad: Tensor, x: Tensor) -> None:
    """Add to a slice's gradient, of `width` rows, given that of its padded logits."""
    if grad.size(1) > width:
        total.add_(weight_gradient(grad, x)[:width])
    else:
        add_weight_gradient_(total, grad, x)


def _padded(weight: Tensor) -> Tensor:
    if weight.is_cuda and len(weight) % GPU_ALIGNMENT:
        return F.pad(weight, (0, 0, 0, -len(weight) % GPU_PADDING))
    return weight


@dataclass(frozen=True)
class _SoftmaxLoss:
    """The cross-entropy of logits that are split by vocabulary.

    It works in place, which in eager mode takes the fewest passes and the fewest fp32 copies.
    """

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
            scores, slope = self._scores_(logits, own)
            mine, columns = own_labels(labels, own.start, own.stop)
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

    def statistics_(self, logits: Tensor, labels: Tensor, own: range, temperature: float) -> Tensor:
        """`_statistics` of one part, which it may overwrite."""
        scores, _ = self._scores_(logits, own, temperature)
        mine, columns = own_labels(labels, own.start, own.stop)
        target, peak = scores.gather(1, columns) * mine, scores.amax(1, keepdim=True)
        return torch.stack([peak + scores.sub_(peak).exp_().sum(1, keepdim=True).log(), target])

    def log_prob_gradient_(
        self,
        logits: Tensor,
        labels: Tensor,
        log_total: Tensor,
        scales: Tensor,
        own: range,
        temperature: float,
    ) -> None:
        """Overwrite `logits` with the gradient of the labels' log-probabilities times `scales`."""
        (scores, slope), scales = self._scores_(logits, own, temperature), scales / temperature
        mine, columns = own_labels(labels, own.start, own.stop)
        scores.sub_(log_total).exp_().mul_(-scales).scatter_add_(1, columns, scales * mine)
        logits.copy_(scores if slope is None else scores.mul_(slope))

    def _scores_(
        self, logits: Tensor, own: range, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor | None]:
        """What the softmax gets, in fp32 and so perhaps in place, and the slope of the cap."""
        scores, slope = logits.float(), None
        if self.cap is not None:
            slope = 1 - scores.div_(self.cap).tanh_().square()
            scores.mul_(self.cap)
        scores[:, len(own) :] = -torch.inf
        return scores if temperature == 1 else scores.div_(temperature), slope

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


class _CompiledSoftmaxLoss(_SoftmaxLoss):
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

    def statistics_(self, logits: Tensor, labels: Tensor, own: range, temperature: float) -> Tensor:
        if temperature != 1:
            return super().statistics_(logits, labels, own, temperature)
        return self.statistics(logits, labels, own.start, own.stop, self.cap)

    def log_prob_gradient_(
        self,
        logits: Tensor,
        labels: Tensor,
        log_total: Tensor,
        scales: Tensor,
        own: range,
        temperature: float,
    ) -> None:
        if temperature != 1:
            return super().log_prob_gradient_(logits, labels, log_total, scales, own, temperature)
        self.gradient_(logits, labels, log_total, 1, own.start, own.stop, self.cap)
        logits.mul_(-scales)
        return None


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def _over_vocabulary(statistics: list[Tensor], tp: Group) -> tuple[Tensor, Tensor]:
    """Each token's log-sum-exp and its label's logit, from those of every rank's parts."""
    gathered = tp.all_gather_stacked(torch.stack(statistics)).flatten(0, 1)
    log_totals, targets = gathered.unbind(1)
    return log_totals.logsumexp(0), targets.sum(0)


def _statistics(logits: Tensor, labels: Tensor, start: int, stop: int, cap: float | None) -> Tensor:
    """[2, tokens, 1]: the log-sum-exp of ids `start` to `stop`, and the label's logit or 0."""
    mine, columns = own_labels(labels, start, stop)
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
    weights: Tensor | int,
    start: int,
    stop: int,
    cap: float | None,
) -> None:
    """Overwrite `logits` with the cross-entropy's gradient. `weights` scale the probabilities."""
    ids = torch.arange(start, start + logits.size(1), device=logits.device)
    scores = capped(logits.float(), cap)
    gradient = (scores - log_total).exp() * weights - (ids == labels[:, None]).float()
    if cap is not None:
        gradient = gradient * (1 - (scores / cap).square())
    logits.copy_(torch.where((labels != IGNORE)[:, None] & (ids < stop), gradient, 0))


def own_labels(labels: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Whether this part holds each label's logit, and in which column. Both are [tokens, 1]."""
    mine = ((labels >= start) & (labels < stop))[:, None]
    return mine, (labels[:, None] - start) * mine
