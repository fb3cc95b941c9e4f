"""Expert parallelism: the router, the experts' linear layers, and the dispatch of tokens.

    x         [batch, sequence, hidden]
    Router    chosen: [batch, sequence, top_k]
    dispatch  one row for each token and chosen expert, sorted by expert: [rows, hidden]
              all-to-all to the ep ranks that hold those experts
              `ExpertLinear`, a grouped matmul in which expert i's rows end at `ends[i]`
              all-to-all back, and unsort: [batch, sequence, top_k, hidden]

For example, with top_k=1 and `chosen` = [2, 0, 2], the rows are tokens 1, 0 and 2, and three
experts have `ends` = [1, 1, 3].
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from runner.config.moe import MoeConfig
from runner.distributed.groups import Group
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.kernels.grouped_matmul import grouped_linear
from runner.kernels.matmul import compute_weight, matmul
from runner.nn.batch import Batch
from runner.nn.layer import Layer

Ends = Tensor | int  # or, without gradients, the one expert that has all the rows
RunExperts = Callable[[Tensor, Ends], Tensor]  # called as `ExpertLinear.forward` is


class Router(Layer):
    """Chooses each token's experts, inside a tensor-parallel region.

    It can balance the load without a loss, as in DeepSeek-V3. A `bias` then takes part in the
    choice, but not in the weights of the chosen, and `after_step` moves it.
    """

    bias: Tensor | None

    def __init__(self, moe: MoeConfig, hidden: int, *, std: float) -> None:
        super().__init__()
        self.top_k, self.bias_rate, self.scoring = moe.top_k, moe.bias_rate, moe.scoring
        self.weight = parameter(moe.experts, hidden, initial=Initial(std=std), partial=True)
        self.register_buffer("bias", None if moe.balance == "loss" else torch.zeros(moe.experts))
        self.groups = GroupRouter(moe) if moe.top_groups < moe.groups else None

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The probabilities, [batch, sequence, experts], and the indices of the `top_k` chosen."""
        # In fp32 under any precision, as rounded scores would often tie. On a CPU, `inner` is
        # not among the matmuls that `autocast` rounds.
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            logits = torch.inner(x.float(), self.weight)
            probabilities = logits.sigmoid() if self.scoring == "sigmoid" else logits.softmax(-1)
        scores = self.scores(probabilities)
        if self.groups is not None:
            scores = self.groups.limited(scores, batch)
        return probabilities, scores.topk(self.top_k).indices

    def scores(self, probabilities: Tensor) -> Tensor:
        """What the experts are ranked by."""
        return probabilities.detach() if self.bias is None else probabilities.detach() + self.bias

    def count_load(self, tokens: Tensor, batch: Batch) -> None:
        """Note the `tokens` that chose each expert, [batch, experts], unless the bias is frozen."""
        if self.bias is not None and self.weight.requires_grad:
            batch.count(self, tokens.long().sum(0))

    def after_step(self, counts: Tensor | None) -> None:
        """Raise the bias of each expert with fewer tokens than the mean, and lower the others'."""
        if self.bias is not None and counts is not None:
            self.bias.add_((counts.sum() - len(counts) * counts).sign() * self.bias_rate)


class GroupRouter(nn.Module):
    """Chooses the groups that a token's experts may come from. It is called as a `Router` is."""

    def __init__(self, moe: MoeConfig) -> None:
        super().__init__()
        self.count, self.top_k = moe.groups, moe.top_groups

    def forward(self, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each group's total and the best groups, for `scores` of [..., groups, size]."""
        totals = scores.topk(2).values.sum(-1)
        return totals, totals.topk(self.top_k).indices

    def scores(self, totals: Tensor) -> Tensor:
        return totals

    def limited(self, scores: Tensor, batch: Batch) -> Tensor:
        """The experts' `scores`, with -inf outside the chosen groups."""
        by_group = torch.unflatten(scores, -1, (self.count, -1))
        totals, chosen = self(by_group, batch)
        penalties = torch.full_like(totals, -torch.inf).scatter(-1, chosen, 0.0)
        return (by_group + penalties[..., None]).flatten(-2)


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
        bias: bool,
        std: float,
    ) -> None:
        super().__init__()
        self.weight = parameter(
            experts,
            outputs,
            inputs,
            initial=Initial(std=std),
            split=(split, mesh.tp),
            ep=mesh.ep,
            cast_to_compute_dtype=True,
        )
        self.bias_share = 1.0 if split == 1 else 1 / mesh.numerics.slices
        outputs_split = (1, mesh.tp) if split == 1 else None
        biases = parameter(
            experts, outputs, initial=Initial(), split=outputs_split, partial=split != 1, ep=mesh.ep
        )
        self.bias = biases if bias else None

    def forward(self, x: Tensor, ends: Ends) -> Tensor:
        """`x` is sorted by expert, and the rows of this rank's expert i end at `ends[i]`."""
        bias = None if self.bias is None else self.bias * self.bias_share
        if isinstance(ends, int):
            matrix = compute_weight(self.weight)[ends]
            return matmul(x, matrix.T, None if bias is None else bias[ends])
        return grouped_linear(x, self.weight, bias, ends)


def dispatch(
    x: Tensor, chosen: Tensor, run: RunExperts, experts: int, mesh: Mesh, *, ends_on_device: bool
) -> Tensor:
    """The outputs of the `chosen` experts, [..., top_k], for `x`, [..., hidden].

    Returns [..., top_k, hidden]. There is one host sync, or none if ep is a single rank and
    `run` takes its `ends_on_device`.
    """
    if _is_lone_token(x, mesh):  # sorting and grouping it would take longer than its matmuls
        return torch.stack([run(x, expert) for expert in chosen.flatten().tolist()], -2)
    expert_of_row, order = chosen.flatten().sort(stable=True)
    rows = x.flatten(0, -2).index_select(0, order // chosen.size(-1))
    ids = torch.arange(experts, device=x.device)
    ends = torch.searchsorted(expert_of_row, ids, right=True, out_int32=True)
    if mesh.ep.size == 1:
        outputs = run(rows, ends if ends_on_device or x.is_meta else ends.cpu())
    elif torch.compiler.is_compiling():  # the number of rows that arrive changes with every batch
        outputs = torch.compiler.disable(_run_on_owners)(rows, ends, run, mesh, ends_on_device)
    else:
        outputs = _run_on_owners(rows, ends, run, mesh, ends_on_device)
    return _unsort(outputs, order).view(*chosen.shape, outputs.size(1))


def _is_lone_token(x: Tensor, mesh: Mesh) -> bool:
    """Whether this is a decode step of one row on a CPU, and the rank has all experts."""
    is_eager_inference = not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    is_free = mesh.ep.size == 1 and not mesh.numerics.layout_invariant
    return is_eager_inference and is_free and x.is_cpu and x.numel() == x.size(-1)


def _run_on_owners(
    rows: Tensor, ends: Tensor, run: RunExperts, mesh: Mesh, ends_on_device: bool
) -> Tensor:
    """Send each row to the rank that holds its expert, and bring the expert's output back."""
    ep, counts = mesh.ep, ends.diff(prepend=ends.new_zeros(1))
    table = ep.all_gather_stacked(counts).view(ep.size, ep.size, -1)  # [from, to, expert]
    on_host = _even_counts(len(rows), table) if table.is_meta else table.cpu()
    sent, received = on_host[ep.rank].sum(1).tolist(), on_host[:, ep.rank].sum(1).tolist()
    # Rows arrive sorted by their sender first, and only then by their expert.
    rows = _AllToAll.apply(rows, sent, received, ep)
    arriving = (table if ends_on_device else on_host)[:, ep.rank]  # [from, expert]
    if mesh.numerics.layout_invariant:  # a matmul gets one micro-batch's rows, as it does at ep=1
        by_sender = zip(rows.split(received), arriving.cumsum(1, dtype=torch.int32), strict=True)
        outputs = torch.cat([run(own, own_ends) for own, own_ends in by_sender])
    else:
        ids = torch.arange(table.size(2), device=rows.device).tile(ep.size)
        expert_of_row = ids.repeat_interleave(table[:, ep.rank].flatten(), output_size=len(rows))
        order, ends = (
            expert_of_row.argsort(stable=True),
            arriving.sum(0).cumsum(0, dtype=torch.int32),
        )
        outputs = _unsort(run(rows.index_select(0, order), ends), order)
    return cast(Tensor, _AllToAll.apply(outputs, received, sent, ep))


def _even_counts(rows: int, table: Tensor) -> Tensor:
    """For `task=plan`, which has no values to route by: every expert gets an equal share."""
    experts = table[0].numel()
    return (torch.arange(experts + 1) * rows // experts).diff().tile(len(table)).view(table.shape)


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
