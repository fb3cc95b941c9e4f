"""Context parallelism: how sequences are split over the cp ranks, and the collectives on them.

A sequence is cut into 2 × cp chunks, and rank r takes chunks r and 2 × cp - 1 - r. An early and a
late chunk give every rank the same work in causal attention. Chunks may differ in length, so no
sequence is padded. With cp=2 and 8 tokens:

    token   0 1 2 3 4 5 6 7
    rank    0 0 1 1 1 1 0 0

`split_sequences` cuts each micro-batch before the first stage, and notes the rank's tokens in
`batch.part`. Layers that treat each position by itself need not know. Attention gathers the keys
(`context_attention.py`), and sums over tokens are completed by `sum_over_cp`.
"""

from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from runner.config.parallel import ParallelConfig
from runner.distributed.groups import wait
from runner.distributed.initial import key_of
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.nn.batch import Batch, SequencePart

SPLIT_WITHOUT_TOKENS = frozenset({"inputs", "positions", "documents"})


def chunks_by_rank(length: int, layout: ParallelConfig) -> list[tuple[range, range]]:
    """Each cp rank's early and late chunk of a sequence of `length` tokens."""
    unit, count = layout.sequence_unit, 2 * layout.cp
    bounds = (length // unit * index // count * unit for index in range(count + 1))
    chunks = [range(start, stop) for start, stop in pairwise(bounds)]
    return [(chunks[rank], chunks[-1 - rank]) for rank in range(layout.cp)]


def split_sequences(batch: Batch, mesh: Mesh) -> Batch:
    """This cp rank's part of a micro-batch. One that asks for logits stays whole on every rank."""
    if mesh.cp.size == 1 or ("tokens" in batch.fields and batch.labels is None):
        return batch
    length, unit = batch.inputs.size(1), mesh.layout.sequence_unit
    if length % unit or length < 2 * mesh.cp.size * unit:
        raise InputError(
            f"parallel.cp={mesh.cp.size} can't split a sample of {length} tokens: it needs at "
            f"least {2 * mesh.cp.size * unit}" + (f", in multiples of {unit}" if unit > 1 else "")
        )
    chunks = chunks_by_rank(length, mesh.layout)[mesh.cp.rank]
    indices = torch.cat([torch.arange(c.start, c.stop, device=mesh.device) for c in chunks])
    part = select_tokens(batch, indices)
    part.key = key_of(batch.key, mesh.cp.rank)  # or PyTorch's own dropout would repeat its masks
    return part


def select_tokens(batch: Batch, indices: Tensor) -> Batch:
    """`batch` with only the tokens at `indices`, in every field that is [batch, sequence, ...].

    A `mask` keeps all its keys. Without `tokens`, only the `inputs` are cut: their loss is taken
    over whole samples.
    """
    length, whole = batch.inputs.size(1), batch.fields | {"positions": batch.positions}
    names = whole.keys() - {"mask"} if "tokens" in whole else SPLIT_WITHOUT_TOKENS & whole.keys()
    fields = {
        name: field.index_select(1, indices)
        for name, field in whole.items()
        if name in names and field.shape[1:2] == (length,)
    }
    if (mask := whole.get("mask")) is not None and mask.dim() == 4 and mask.size(2) == length:
        fields["mask"] = mask.index_select(2, indices)
    return batch.as_part(SequencePart(indices, length), fields)


def all_gather_sequence(x: Tensor, length: int, mesh: Mesh) -> Tensor:
    """The whole sequences, from each rank's [batch, its tokens, ...]."""
    chunks = chunks_by_rank(length, mesh.layout)
    padding = _most_tokens(chunks) - x.size(1)
    parts = mesh.cp.all_gather_stacked(torch.cat([x, _zeros(x, padding)], 1) if padding else x)
    pairs = list(zip(parts, chunks, strict=True))
    early = [part.narrow(1, 0, len(first)) for part, (first, _) in pairs]
    late = [part.narrow(1, len(first), len(second)) for part, (first, second) in pairs]
    return torch.cat([*early, *reversed(late)], 1)


def reduce_scatter_sequence(whole: Tensor, mesh: Mesh) -> Tensor:
    """This rank's tokens of the sum of all ranks' `whole`, [batch, sequence, ...]."""
    chunks = chunks_by_rank(whole.size(1), mesh.layout)
    most, pieces = _most_tokens(chunks), []
    for own in chunks:
        pieces += [whole[:, chunk.start : chunk.stop] for chunk in own]
        pieces.append(_zeros(whole, most - sum(map(len, own))))
    total, works = mesh.cp.start_reduce_scatter(torch.cat(pieces, 1), dim=1)
    wait(works)
    return total[:, : sum(map(len, chunks[mesh.cp.rank]))].contiguous()


def gather_from_cp_region(x: Tensor, part: SequencePart, mesh: Mesh) -> Tensor:
    """`all_gather_sequence` in forward, and `reduce_scatter_sequence` in backward."""
    return cast(Tensor, _all_gather(x, part.length, mesh.name))


def sum_over_cp(x: Tensor, batch: Batch, mesh: Mesh) -> Tensor:
    """Complete a sum over this rank's tokens to one over whole sequences. It has no gradient."""
    return x if batch.part is None else cast(Tensor, _all_reduce(x.detach(), mesh.name))


def _most_tokens(chunks: list[tuple[range, range]]) -> int:
    return max(len(early) + len(late) for early, late in chunks)


def _zeros(like: Tensor, tokens: int) -> Tensor:
    return like.new_zeros(like.size(0), tokens, *like.shape[2:])


# The collectives as operators, which a compiled graph can hold.


@torch.library.custom_op("lockstep::cp_all_reduce", mutates_args=())
def _all_reduce(x: Tensor, mesh: str) -> Tensor:
    return Mesh.named(mesh).cp.all_reduce_(x.clone(memory_format=torch.contiguous_format))


@_all_reduce.register_fake
def _(x: Tensor, mesh: str) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("lockstep::cp_all_gather", mutates_args=())
def _all_gather(x: Tensor, length: int, mesh: str) -> Tensor:
    return all_gather_sequence(x, length, Mesh.named(mesh))


@_all_gather.register_fake
def _(x: Tensor, length: int, mesh: str) -> Tensor:
    return _zeros(x, length)


@torch.library.custom_op("lockstep::cp_reduce_scatter", mutates_args=())
def _reduce_scatter(whole: Tensor, own_tokens: int, mesh: str) -> Tensor:
    return reduce_scatter_sequence(whole, Mesh.named(mesh))


@_reduce_scatter.register_fake
def _(whole: Tensor, own_tokens: int, mesh: str) -> Tensor:
    return _zeros(whole, own_tokens)


def _save_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.own_tokens, ctx.mesh = inputs[0].size(1), inputs[2]


_all_gather.register_autograd(
    lambda ctx, grad: (_reduce_scatter(grad, ctx.own_tokens, ctx.mesh), None, None),
    setup_context=_save_sizes,
)
