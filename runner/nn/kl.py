"""The KL divergence from a teacher's head to a student's, without the whole logits of either.

It is the student's fused loss (`head.py`) with another function of each chunk of its logits:

    1. the teacher's logits of the same tokens are computed, and sent to the tp ranks that hold the
       student's of the same ids. Ranks exchange some only if the vocabularies are padded unalike;
    2. the ranks all-gather four numbers per token, from which follow the KL and the cross-entropy;
    3. the student's logits are overwritten by their gradient: its probabilities less the teacher's.

The teacher's softmax covers the first `shared` ids, and gives any others the probability zero. The
student's covers all of its own, so it learns not to choose those.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.distributed.groups import Group
from runner.kernels.matmul import compute_weight
from runner.nn.batch import IGNORE
from runner.nn.head import LogitChunks, VocabParallelHead, capped, own_labels

NO_ID = -1e30  # the logit of a column without an id. With -inf, its term of the KL would be NaN
# Eager mode makes several fp32 copies of what it works on, so it takes a chunk in pieces of these
# many logits. On a CPU they stay in the cache.
EAGER_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 26}


class TeacherLogits:
    """Those of `head` for its input `x`, handed out for one chunk of tokens after another."""

    def __init__(self, head: VocabParallelHead, x: Tensor) -> None:
        if (dtype := compute_weight(head.weight).dtype).itemsize == 2:
            x = x.to(dtype)
        offsets = None if head.row_offsets is None else head.row_offsets.of_logits(head, x)
        x = head.mesh.numerics.enter_region(x).flatten(0, -2)
        self.chunks = LogitChunks(head, x, None if offsets is None else offsets.flatten(0, -2))
        self.head, self.cap, self.done = head, head.softmax_loss_.cap, 0

    def next_like(self, parts: Sequence[Tensor], ids: Sequence[range], size: int) -> list[Tensor]:
        """The next tokens' logits, cut like the `parts` with `ids` of a head that has `size`."""
        rows = slice(self.done, self.done + len(parts[0]))
        self.done, own = rows.stop, self.chunks.logits(rows)
        if size == self.head.vocab_size and list(ids) == self.chunks.ids:
            return own
        held = list(zip(own, self.chunks.ids, strict=True))
        if self.head.mesh.tp.size > 1 and size != self.head.vocab_size:
            held += self._exchange(held, size)
        aligned = list(map(torch.zeros_like, parts))
        for into, wanted in zip(aligned, ids, strict=True):
            for logits, has in held:
                both = _overlap(wanted, has)
                _columns(into, wanted, both).copy_(_columns(logits, has, both))
        return aligned

    def _exchange(self, held: list[tuple[Tensor, range]], size: int) -> list[tuple[Tensor, range]]:
        """The logits that other ranks hold of this rank's share of `size` ids."""
        tp = self.head.mesh.tp

        def moving(source: int, target: int) -> range:
            has, wants = _share(tp, source, self.head.vocab_size), _share(tp, target, size)
            return range(0) if source == target else _overlap(has, wants)

        sent = [moving(tp.rank, rank) for rank in range(tp.size)]
        received = [moving(rank, tp.rank) for rank in range(tp.size)]
        outgoing = [_columns(x, has, _overlap(has, ids)).T for ids in sent for x, has in held]
        arrived = tp.all_to_all(torch.cat(outgoing), [*map(len, sent)], [*map(len, received)])
        return list(zip(arrived.T.split([*map(len, received)], 1), received, strict=True))


class Divergence:
    """KL(teacher ‖ student), summed over the labelled tokens. The gradient is the student's.

    Each method also returns the student's summed cross-entropy, which has no gradient.
    """

    def __init__(self, shared: int, *, compiled: bool) -> None:
        self.shared, self.compiled = shared, compiled
        self.statistics = torch.compile(_statistics) if compiled else _statistics
        self.gradient_ = torch.compile(_gradient_) if compiled else _gradient_

    def fused(
        self, head: VocabParallelHead, x: Tensor, teacher: TeacherLogits, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From the student's `head` and its input."""
        loss_ = _ChunkDivergence(self, head, teacher)
        with_other_loss: Any = copy.copy(head)  # it shares the parameters and the hooks
        with_other_loss.softmax_loss_, with_other_loss.statistics = loss_, []
        return with_other_loss(x, labels), torch.stack(loss_.cross_entropies).sum()

    def of_logits(self, student: Tensor, teacher: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For models that give only their whole logits."""
        log_q = student.float().log_softmax(-1)
        log_p = teacher[..., : self.shared].float().log_softmax(-1).clamp(min=NO_ID)
        by_token = (log_p.exp() * (log_p - log_q[..., : self.shared].clamp(min=NO_ID))).sum(-1)
        flat = log_q.detach().flatten(0, -2), labels.flatten()
        cross_entropy = F.nll_loss(*flat, ignore_index=IGNORE, reduction="sum")
        return by_token.where(labels != IGNORE, 0).sum(), cross_entropy


class _Slice(NamedTuple):
    """Both models' logits of `width` ids from `start` on, [tokens, those and then any padding]."""

    student: Tensor
    teacher: Tensor
    start: int
    width: int
    shared: int  # how many of them are the teacher's too
    cap: float | None
    teacher_cap: float | None

    def scores(self) -> tuple[Tensor, Tensor]:
        """What each model's softmax takes."""
        ours = _scores(self.student, self.width, self.cap)
        return ours, _scores(self.teacher, self.shared, self.teacher_cap)


class _ChunkDivergence:
    """Takes the place of a head's cross-entropy, which is called on its chunks in their order."""

    def __init__(self, kl: Divergence, student: VocabParallelHead, teacher: TeacherLogits) -> None:
        self.kl, self.teacher, self.size = kl, teacher, student.vocab_size
        self.caps = student.softmax_loss_.cap, teacher.cap
        self.cross_entropies: list[Tensor] = []

    def __call__(
        self, parts: Sequence[Tensor], ids: Sequence[range], labels: Tensor, tp: Group
    ) -> Tensor:
        """Return the summed KL, and overwrite `parts` with its gradient."""
        theirs, shared = self.teacher.next_like(parts, ids, self.size), range(self.kl.shared)
        slices = [
            _Slice(
                ours.detach(), other, own.start, len(own), len(_overlap(own, shared)), *self.caps
            )
            for ours, other, own in zip(parts, theirs, ids, strict=True)
        ]
        statistics = torch.stack(
            [
                torch.cat(
                    [self.kl.statistics(labels[rows], x) for rows, x in self._pieces(each)], 1
                )
                for each in slices
            ]
        )
        log_q, log_p, within, targets = tp.all_gather_stacked(statistics).flatten(0, 1).unbind(1)
        totals = torch.stack([log_q.logsumexp(0), log_p.logsumexp(0)])
        log_q, log_p = log_q - totals[0], log_p - totals[1]  # each slice's share of the probability
        # The chain rule: the KL within each slice, and that between the slices' shares.
        divergences = (log_p.exp() * (within + log_p - log_q)).sum(0)
        valid = (labels != IGNORE)[:, None]
        self.cross_entropies.append((totals[0] - targets.sum(0)).where(valid, 0).sum())
        totals = totals.where(valid, torch.inf)  # which makes both probabilities zero
        for each in slices:
            for rows, piece in self._pieces(each):
                self.kl.gradient_(totals[:, rows], piece)
        return divergences.where(valid, 0).sum()[None]

    def _pieces(self, whole: _Slice) -> Iterator[tuple[slice, _Slice]]:
        student, teacher = whole.student, whole.teacher
        size = max(1, EAGER_LOGITS[student.device.type] // student.size(1))
        size = len(student) if self.kl.compiled else size
        for rows in (slice(start, start + size) for start in range(0, len(student), size)):
            yield rows, whole._replace(student=student[rows], teacher=teacher[rows])


def _statistics(labels: Tensor, part: _Slice) -> Tensor:
    """[4, tokens, 1]: both log-sum-exps, the KL within the slice, and the label's logit or 0."""
    ours, theirs = part.scores()
    log_q, log_p = ours.log_softmax(1), theirs.log_softmax(1)
    totals = [x.amax(1, True) - log.amax(1, True) for x, log in ((ours, log_q), (theirs, log_p))]
    within = -log_q.sub_(log_p).mul_(log_p.exp_()).sum(1, keepdim=True)
    mine, columns = own_labels(labels, part.start, part.start + part.width)
    target = capped(part.student.gather(1, columns).float(), part.cap) * mine
    return torch.stack([*totals, within, target])


def _gradient_(log_totals: Tensor, part: _Slice) -> None:
    """Overwrite the student's logits with their gradient. The teacher's may be overwritten too."""
    ours, theirs = part.scores()
    slope = None if part.cap is None else 1 - (ours / part.cap).clamp(min=-1).square()
    gradient = ours.sub_(log_totals[0]).exp_().sub_(theirs.sub_(log_totals[1]).exp_())
    part.student.copy_(gradient if slope is None else gradient.mul_(slope))


def _scores(logits: Tensor, width: int, cap: float | None) -> Tensor:
    """In fp32. Only the first `width` columns have ids."""
    scores = capped(logits.float(), cap)
    if logits.size(1) == width:
        return scores
    return scores.where(torch.arange(logits.size(1), device=logits.device) < width, NO_ID)


def _share(tp: Group, rank: int, size: int) -> range:
    return Group(tp.ranks, rank).share(size)


def _overlap(one: range, other: range) -> range:
    return range(start := max(one.start, other.start), max(start, min(one.stop, other.stop)))


def _columns(logits: Tensor, ids: range, some: range) -> Tensor:
    """Those for `some` of the `ids` that `logits` are for."""
    return logits[:, max(0, some.start - ids.start) :][:, : len(some)]
