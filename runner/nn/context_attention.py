"""Attention under context parallelism. Each function also takes whole sequences.

Each rank all-gathers the keys and values, and attends with its own two chunks of queries. Nothing
is merged across ranks, so windows and isolated documents work as they do on one.

    forward    own key, value -> all-gather -> one kernel call for each chunk of queries
    saved      only the rank's own query, key and value, [batch, own tokens, heads, head]
    backward   all-gather again -> kernel -> reduce-scatter the keys' and values' gradients

Attention with a mask goes through `whole_keys` instead, and saves the gathered keys.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.kernels import document_attention as kernel
from runner.kernels.host import new_handle, value_of
from runner.nn.batch import Batch, SequencePart
from runner.nn.context import (
    all_gather_sequence,
    chunks_by_rank,
    gather_from_cp_region,
    reduce_scatter_sequence,
)

_STATE_TENSORS = 3  # what the kernel returns for its backward pass, after its output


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = inputs[5:]
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    query, key, value, documents, *outputs = ctx.saved_tensors
    return *_backward(grads[0], [query, key, value], outputs, documents, *ctx.options), *[None] * 7


_forward.register_autograd(_differentiate, setup_context=_save)
