"""Context parallelism: how sequences are split over the cp ranks, and attention across them.

A sequence is cut into 2 × cp chunks, and rank r takes chunks r and 2 × cp - 1 - r. An early and a
late chunk give every rank the same work in causal attention. Chunks may differ in length, so no
sequence is padded. With cp=2 and 8 tokens:

    token   0 1 2 3 4 5 6 7
    rank    0 0 1 1 1 1 0 0

`split_sequences` cuts each micro-batch before the first stage, and notes the rank's tokens in
`batch.part`. Layers that treat each position by itself need not know, and sums over tokens are
completed by `sum_over_cp`. In attention, each rank attends with its own queries to all keys.
Nothing is merged across ranks, so windows and isolated documents work as they do on one.

    forward    own key, value -> all-gather -> one kernel call for each chunk of queries
    saved      only the rank's own query, key and value, [batch, own tokens, heads, head]
    backward   all-gather again -> kernel -> reduce-scatter the keys' and values' gradients

Attention with a mask goes through `whole_keys` instead, and saves the gathered keys.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from runner.config.parallel import ParallelConfig
from runner.distributed.groups import wait
from runner.distributed.initial import key_of
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.kernels import document_attention as kernel
from runner.kernels.host import new_handle, value_of
from runner.nn.batch import Batch, SequencePart

SPLIT_WITHOUT_TOKENS = frozenset({"inputs", "positions", "documents"})
_STATE_TENSORS = 3  # what the attention kernel returns for its backward pass, after its output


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
    parts = torch.stack(torch.cat(pieces, 1).chunk(mesh.cp.size, 1))
    total = torch.empty_like(parts[0])
    wait(mesh.cp.start_reduce_scatter_into(total, parts))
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

# Attention. Each function also takes whole sequences.


def attend_causally(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor | None,
    dropout: float,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    part: SequencePart | None,
    mesh: Mesh,
) -> Tensor:
    """`attend_within_documents` on this rank's `part` of each sequence."""
    if part is None:
        return kernel.attend_within_documents(
            query, key, value, documents, dropout, seed, scale=scale, window=window
        )
    inputs = [x.to(value.dtype).transpose(1, 2) for x in (query, key, value)]
    options = dropout, scale, window, part.length, mesh.name
    output: Tensor = _forward(*inputs, documents, seed, *options)[0]
    return output.transpose(1, 2)


def attention_mask(batch: Batch, mesh: Mesh, *, causal: bool) -> Tensor | None:
    """`batch.mask`, with isolated documents also where it is bidirectional or split over cp."""
    part, fields = batch.part, batch.fields
    if "mask" in fields or "documents" not in fields or (causal and part is None):
        return batch.mask
    own = fields["documents"]
    whole = own if part is None else gather_from_cp_region(own, part, mesh)
    mask = own[:, None, :, None] == whole[:, None, None]
    if not causal:
        return mask
    return mask & (torch.arange(whole.size(1), device=own.device) <= batch.indices_of(own)[:, None])


def whole_keys(
    key: Tensor, value: Tensor, mask: Tensor | None, part: SequencePart | None, mesh: Mesh
) -> tuple[Tensor, Tensor]:
    """The keys and values of whole sequences, [batch, heads, sequence, head], for `mask`."""
    if part is None:
        return key, value
    if mask is not None and mask.size(-1) != part.length:
        raise InputError(
            f"under parallel.cp, a layer made an attention mask for its {mask.size(-1)} tokens, "
            f"but attention sees all {part.length}; give the mask in the samples, or try "
            "parallel.cp=1"
        )
    key, value = (
        gather_from_cp_region(x.transpose(1, 2), part, mesh).transpose(1, 2) for x in (key, value)
    )
    return key, value


class _Chunk(NamedTuple):
    queries: slice  # of this rank's tokens
    keys: slice  # of the whole sequence: those that the queries can see
    inputs: list[Tensor]  # the kernel's query, key and value
    documents: Tensor | None


def _chunks(
    query: Tensor, whole: Tensor, documents: Tensor | None, window: int | None, mesh: Mesh
) -> Iterator[_Chunk]:
    """This rank's two calls of the kernel. `whole` has the keys' heads and then the values'."""
    early, late = chunks_by_rank(whole.size(1), mesh.layout)[mesh.cp.rank]
    for queries, chunk in ((slice(len(early)), early), (slice(len(early), None), late)):
        keys = slice(max(0, chunk.start - window + 1) if window else 0, chunk.stop)
        inputs = [query[:, queries], *whole[:, keys].chunk(2, 2)]
        own = None if documents is None else new_handle(value_of(documents)[:, keys], query.device)
        yield _Chunk(queries, keys, inputs, own)


@torch.library.custom_op("lockstep::context_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    scale: float,
    window: int | None,
    length: int,
    mesh: str,
) -> list[Tensor]:
    """On [batch, tokens, heads, head]. Returns the output, then the kernel's state by chunk."""
    whole = all_gather_sequence(torch.cat([key, value], 2), length, Mesh.named(mesh))
    outputs, states = [], []
    for index, chunk in enumerate(_chunks(query, whole, documents, window, Mesh.named(mesh))):
        own_seed = None if seed is None else new_handle(value_of(seed) ^ index, seed.device)
        output, *state = kernel.forward(
            *chunk.inputs, chunk.documents, own_seed, dropout, scale, window
        )
        outputs.append(output)
        states += state
    return [torch.cat(outputs, 1), *states]


@_forward.register_fake
def _(query: Tensor, *arguments: Any) -> list[Tensor]:
    length, mesh = arguments[-2], Mesh.named(arguments[-1])
    chunks = chunks_by_rank(int(length), mesh.layout)[mesh.cp.rank]
    states = [x for chunk in chunks for x in kernel.empty_outputs(query[:, : len(chunk)])[1:]]
    return [query.new_empty(query.shape), *states]


@torch.library.custom_op("lockstep::context_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    inputs: list[Tensor],
    outputs: list[Tensor],
    documents: Tensor | None,
    dropout: float,
    scale: float,
    window: int | None,
    length: int,
    mesh: str,
) -> list[Tensor]:
    """The gradients of `inputs`: the query, the key and the value."""
    (query, key, value), (output, *states) = inputs, outputs
    whole = all_gather_sequence(torch.cat([key, value], 2), length, Mesh.named(mesh))
    query_grads, whole_grad = [], torch.zeros_like(whole)
    for index, chunk in enumerate(_chunks(query, whole, documents, window, Mesh.named(mesh))):
        saved = [output[:, chunk.queries], *states[index * _STATE_TENSORS :][:_STATE_TENSORS]]
        query_grad, *grads = kernel.backward(
            grad[:, chunk.queries], chunk.inputs, saved, chunk.documents, dropout, scale, window
        )
        query_grads.append(query_grad)
        for total, part in zip(whole_grad[:, chunk.keys].chunk(2, 2), grads, strict=True):
            total.add_(part)
    own_grads = reduce_scatter_sequence(whole_grad, Mesh.named(mesh)).chunk(2, 2)
    copies = [x.clone(memory_format=torch.contiguous_format) for x in own_grads]
    return [torch.cat(query_grads, 1), *copies]  # an operator's results can't share memory


_backward.register_fake(kernel.empty_gradients)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    query, key, value, documents, *outputs = ctx.saved_tensors
    return *_backward(grads[0], [query, key, value], outputs, documents, *ctx.options), *[None] * 7


_forward.register_autograd(_differentiate, setup_context=kernel.save_for_backward)
