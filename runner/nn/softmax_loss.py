"""The cross-entropy of logits that are split by vocabulary, with its gradient in their place."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.distributed.mesh import Group
from runner.nn.batch import IGNORE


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
