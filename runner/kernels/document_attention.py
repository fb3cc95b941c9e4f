"""Causal attention within documents and sliding windows, without a sequence × sequence mask.

In half precision on a GPU it is variable-length flash attention. Elsewhere, documents of similar
length are padded into small batches for ordinary attention, which backward recomputes.

It is a custom operator, so `torch.compile` sees neither the number of documents nor their lengths.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.kernels.attention import attend, autograd_inside_an_operator, repeatable, suits_flash
from runner.kernels.host import fake_handle, new_handle, to_device, value_of
from runner.kernels.threaded_operators import threaded_operators

# The keys in one padded batch of documents, unless a single document has more.
BATCH_TOKENS = {"cpu": 1 << 10, "cuda": 1 << 14}
# A block that needs a mask has this many queries, so that masks grow only linearly with the keys.
MASKED_QUERIES = {"cpu": 128, "cuda": 512}
# With dropout, the CPU's kernel stores all its scores, so it gets this many queries at a time.
CPU_DROPOUT_QUERIES = 64
# Flash attention's limits: its backward on consumer GPUs, and the size of a CUDA grid.
FLASH_MAX_CONSUMER_HEAD_SIZE, FLASH_MAX_DOCUMENTS = 192, 65535
DATACENTER_CAPABILITIES = ((8, 0), (9, 0), (10, 0))

Offsets = NDArray[np.int64]


class Segments(NamedTuple):
    """Where each document starts among all the queries and all the keys, and where the last ends.

    A document's queries are those of its last tokens, and it may have none.
    """

    queries: Offsets
    keys: Offsets

    @classmethod
    def of(cls, query: Tensor, key: Tensor, documents: Tensor | None) -> "Segments":
        """For inputs of [batch, sequence, ...]. Without `documents`, a handle, each row is one."""
        (rows, queries), keys = query.shape[:2], key.size(1)
        if documents is None:
            return cls(np.arange(rows + 1) * queries, np.arange(rows + 1) * keys)
        ids = value_of(documents)
        starts = np.ones(ids.shape, bool)
        starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
        offsets = np.append(np.flatnonzero(starts), ids.size)
        row, column = np.divmod(offsets, keys)
        return cls(row * queries + np.maximum(column - (keys - queries), 0), offsets)


def attend_within_documents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor | None,
    dropout: float,
    seed: Tensor | None,
    *,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """The inputs are [batch, heads, sequence, head]. Keys and values may have fewer heads.

    If there are fewer queries than keys, they are those of the last tokens. A query sees itself and
    the `window - 1` keys before it. `documents` is a handle of an array, [batch, keys], with a run
    of equal ids for each document. `seed` is a handle of the dropout's seed.
    """
    inputs = [x.to(value.dtype).transpose(1, 2) for x in (query, key, value)]
    output: Tensor = forward(*inputs, documents, seed, dropout, scale, window)[0]
    return output.transpose(1, 2)


@torch.library.custom_op("lockstep::document_attention", mutates_args=())
def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """On [batch, sequence, heads, head]. Returns the output, then what backward needs: flash
    attention's log-sum-exp and RNG state, and a copy of the seed, which must not be drawn again."""
    segments, device = Segments.of(query, key, documents), query.device
    inputs = [x.flatten(0, 1) for x in (query, key, value)]
    seed = new_handle(value_of(seed) or 0, device)
    with repeatable(value_of(seed), device):
        if _suits_varlen_flash(query, segments):
            lengths, options = _flash_lengths(segments, device), _flash_options(scale, window)
            output, lse, rng_state, *_ = torch.ops.aten._flash_attention_forward(
                *map(_aligned, inputs), *lengths, dropout, True, False, **options
            )
            return output.contiguous().view(query.shape), lse, rng_state, seed
        output, lse, rng_state, _ = empty_outputs(query)
        for block in blocks(segments, window, device, dropout):
            mixed = block.attend(block.gather(*inputs), dropout, scale).index_select(0, block.real)
            output.flatten(0, 1).index_copy_(0, block.targets, mixed.to(output.dtype))
        return output, lse, rng_state, seed


def empty_outputs(query: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lse = query.new_empty(query.size(2), query.size(0) * query.size(1), dtype=torch.float32)
    rng_state = query.new_empty(2, dtype=torch.uint64)
    return query.new_empty(query.shape), lse, rng_state, fake_handle(query.device)


@torch.library.custom_op("lockstep::document_attention_backward", mutates_args=())
def backward(
    grad: Tensor,
    inputs: list[Tensor],
    outputs: list[Tensor],
    documents: Tensor | None,
    dropout: float,
    scale: float,
    window: int | None,
) -> list[Tensor]:
    """The gradients of `inputs`: the query, the key and the value."""
    segments, device = Segments.of(grad, inputs[1], documents), grad.device
    shapes, (output, lse, rng_state, seed) = [x.shape for x in inputs], outputs
    grad, *inputs = (x.flatten(0, 1) for x in (grad, *inputs))
    if _suits_varlen_flash(grad, segments):
        tensors = map(_aligned, (grad, *inputs, output.flatten(0, 1)))
        lengths, options = _flash_lengths(segments, device), _flash_options(scale, window)
        grads = torch.ops.aten._flash_attention_backward(
            *tensors, lse, *lengths, dropout, True, rng_state, rng_state.new_empty(0), **options
        )
        return [x.contiguous().view(shape) for x, shape in zip(grads, shapes, strict=True)]
    totals = [grad.new_zeros(shape, dtype=torch.float32) for shape in shapes]
    with repeatable(value_of(seed), device):
        for block in blocks(segments, window, device, dropout):
            leaves = block.gather(*inputs)
            padded = leaves[0].new_zeros(block.queries.numel(), *grad.shape[1:])
            padded.index_copy_(0, block.real, grad.index_select(0, block.targets).to(padded.dtype))
            with autograd_inside_an_operator():
                mixed = block.attend([x.requires_grad_() for x in leaves], dropout, scale)
                grads = torch.autograd.grad(mixed, leaves, padded)
            for total, rows, part in zip(totals, block.rows, grads, strict=True):  # padding adds 0
                total.flatten(0, 1).index_add_(0, rows.flatten(), part.flatten(0, 1).float())
    return [total.to(grad.dtype) for total in totals]


def empty_gradients(grad: Tensor, inputs: list[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.options = inputs[5:]
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    query, key, value, documents, *outputs = ctx.saved_tensors
    return *backward(grad, [query, key, value], outputs, documents, *ctx.options), *[None] * 5


forward.register_fake(empty_outputs)
backward.register_fake(empty_gradients)
forward.register_autograd(_differentiate, setup_context=save_for_backward)


class AttentionBlock(NamedTuple):
    """Parts of some documents, as indices of tokens. Each is padded by repeating its last token."""

    queries: Tensor  # [documents, positions]: the tokens of the last columns of `keys`
    keys: Tensor
    real: Tensor  # which of the flattened `queries` aren't padding
    targets: Tensor  # the tokens that those are
    window: int | None

    @property
    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries, self.keys, self.keys

    def gather(self, *inputs: Tensor) -> list[Tensor]:
        """The query, key and value, [documents, positions, heads, head]. On a CPU, in fp32."""
        parts = [
            x.detach().index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:])
            for x, rows in zip(inputs, self.rows, strict=True)
        ]
        return [x.float() if x.is_cpu else x for x in parts]

    def attend(self, gathered: list[Tensor], dropout: float, scale: float) -> Tensor:
        """Returns [documents × positions, heads, head]."""
        query, key, value = (x.transpose(1, 2) for x in gathered)
        queries, keys, mask = query.size(2), key.size(2), None
        if keys > min(queries, self.window or queries):
            mask = query.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
            mask = mask.triu_(keys - queries - self.window + 1) if self.window else mask
        with threaded_operators():
            mixed = attend(query, key, value, mask, dropout, causal=mask is None, scale=scale)
        return mixed.transpose(1, 2).flatten(0, 1)


def blocks(
    segments: Segments, window: int | None, device: torch.device, dropout: float
) -> Iterator[AttentionBlock]:
    """Blocks in which every query comes once, with all the keys that it sees."""
    lengths = np.diff(segments.queries)
    for chosen, earlier in _batches(segments, BATCH_TOKENS[device.type]):
        longest, length = int(lengths[chosen[0]]), lengths[chosen, None]
        queries = segments.queries[chosen, None] + np.minimum(np.arange(longest), length - 1)
        keys = segments.keys[chosen, None] + np.minimum(
            np.arange(earlier + longest), earlier + length - 1
        )
        is_real = np.arange(longest) < length
        step = MASKED_QUERIES[device.type] if earlier or longest > (window or longest) else longest
        if dropout and device.type == "cpu":
            step = CPU_DROPOUT_QUERIES
        for first in range(0, longest, step):
            own, real = queries[:, first : first + step], is_real[:, first : first + step]
            oldest = max(0, earlier + first - window + 1) if window else 0
            parts = own, keys[:, oldest : earlier + first + step], np.flatnonzero(real), own[real]
            yield AttentionBlock._make([*(to_device(part, device) for part in parts), window])


def _batches(segments: Segments, tokens: int) -> Iterator[tuple[Offsets, int]]:
    """Batches of documents from the longest down, in which padding at most doubles a length.

    Each comes with the number of keys that its documents all have before their first query.
    """
    lengths = np.diff(segments.queries)
    extra_keys = np.diff(segments.keys) - lengths
    by_length = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for earlier in np.unique(extra_keys[by_length]).tolist():
        left = by_length[extra_keys[by_length] == earlier]
        while len(left):
            longest = lengths[left[0]]
            fitting = left[: max(1, tokens // (earlier + longest))]
            count = np.count_nonzero(2 * lengths[fitting] >= longest)
            yield left[:count], earlier
            left = left[count:]


def _suits_varlen_flash(query: Tensor, segments: Segments) -> bool:
    if not (query.is_cuda and suits_flash(query)):
        return False
    gpu, head_size = torch.cuda.get_device_properties(query.device), query.size(-1)
    fits = (
        head_size <= FLASH_MAX_CONSUMER_HEAD_SIZE
        or (gpu.major, gpu.minor) in DATACENTER_CAPABILITIES
    )
    return fits and head_size % 8 == 0 and len(segments.keys) <= FLASH_MAX_DOCUMENTS


def _flash_lengths(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    cu_seqlens = to_device(np.array(segments, np.int32), device)
    # A longest length of 1 selects a kernel that is meant for decoding.
    queries, keys = (max(int(np.diff(offsets).max()), 2) for offsets in segments)
    return cu_seqlens[0], cu_seqlens[1], queries, keys


def _flash_options(scale: float, window: int | None) -> dict[str, float]:
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return {"scale": scale, **limits}


def _aligned(x: Tensor) -> Tensor:
    """Flash attention takes any strides, such as a fused QKV's, that keep each head aligned."""
    aligned = x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.data_ptr() % 16)
    return x if aligned else x.clone(memory_format=torch.contiguous_format)
