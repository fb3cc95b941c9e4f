"""Experts that are spread over the expert-parallel ranks, and the way of the tokens to them."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from runner.kernels.matmul import linear
from runner.parallel.batch import Batch
from runner.parallel.collectives import communicate
from runner.parallel.initial import Initial
from runner.parallel.mesh import Group, Mesh
from runner.parallel.placement import parameter


class Router(nn.Module):
    """Chooses each token's experts, inside a tensor-parallel region."""

    def __init__(self, experts: int, hidden: int, top_k: int, *, std: float = 0.02) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = parameter(experts, hidden, initial=Initial(std=std), partial=True)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The probabilities, [batch, sequence, experts], and the indices of the `top_k` largest."""
        # In fp32 under any precision, as rounded scores would often tie. On a CPU, `inner` is
        # not among the products that `autocast` rounds.
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            probabilities = torch.inner(x.float(), self.weight).softmax(-1)
        return probabilities, probabilities.topk(self.top_k).indices


class ExpertLinear(nn.Module):
    """A linear layer for each expert: [experts, outputs, inputs], with `split` over the tp ranks.

    Split by its inputs, it gives partial results, each with a part of the bias.
    """

    __call__: Callable[..., Tensor]

    def __init__(
        self,
        experts: int,
        outputs: int,
        inputs: int,
        split: int,
        mesh: Mesh,
        *,
        bias: bool = True,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        self.weight = parameter(
            experts, outputs, inputs, initial=Initial(std=std), split=(split, mesh.tp), ep=mesh.ep
        )
        self.bias_share = 1.0 if split == 1 else 1 / mesh.tp.size
        outputs_split = (1, mesh.tp) if split == 1 else None
        biases = parameter(
            experts, outputs, initial=Initial(), split=outputs_split, partial=split != 1, ep=mesh.ep
        )
        self.bias = biases if bias else None

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        """`x` has `counts[i]` rows for this rank's expert i. One without any runs all the same,
        so that the ranks' backward passes, and the collectives in them, stay alike."""
        biases = [None] * len(counts) if self.bias is None else self.bias * self.bias_share
        parts = zip(x.split(counts), self.weight, biases, strict=True)
        return torch.cat([linear(rows, weight, bias) for rows, weight, bias in parts])


def dispatch(
    x: Tensor, chosen: Tensor, run: Callable[[Tensor, list[int]], Tensor], experts: int, ep: Group
) -> Tensor:
    """What the `chosen` experts, [..., top_k], make of `x`, [..., hidden]: [..., top_k, hidden].

    `run(rows, counts)` applies this rank's experts to rows that are sorted by expert.
    """
    order = chosen.flatten().argsort(stable=True)
    rows = x.flatten(0, -2).index_select(0, order // chosen.size(-1))
    counts = chosen.flatten().bincount(minlength=experts)
    answers = run(rows, counts.tolist()) if ep.size == 1 else _run_remotely(rows, counts, run, ep)
    return _unsort(answers, order).view(*chosen.shape, answers.size(1))


def _run_remotely(
    rows: Tensor, counts: Tensor, run: Callable[[Tensor, list[int]], Tensor], ep: Group
) -> Tensor:
    table = (
        torch.stack(ep.all_gather(counts)).cpu().view(ep.size, ep.size, -1)
    )  # [from, to, expert]
    arriving = table[:, ep.rank]
    sent, received = table[ep.rank].sum(1).tolist(), arriving.sum(1).tolist()
    # Rows arrive sorted by their sender first, and only then by their expert.
    expert_of_row = torch.arange(table.size(2)).tile(ep.size).repeat_interleave(arriving.flatten())
    order = expert_of_row.argsort(stable=True).to(rows.device)
    rows = communicate(_AllToAll, rows, sent, received, ep)
    answers = _unsort(run(rows.index_select(0, order), arriving.sum(0).tolist()), order)
    return cast(Tensor, communicate(_AllToAll, answers, received, sent, ep))


def _unsort(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, order, rows)


class _AllToAll(torch.autograd.Function):
    """Sends `sent[i]` rows to rank i and receives `received[i]`. Gradients go the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], ep: Group) -> Tensor:
        ctx.way_back = received, sent, ep
        return ep.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None
