"""Causal attention within each document of packed sequences, without a sequence × sequence mask.

In half precision on a GPU it is variable-length flash attention. Elsewhere, documents of similar
length are padded into small batches for ordinary causal attention, which backward recomputes.

It is a custom operator, so `torch.compile` sees neither the number of documents nor their lengths.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.kernels.attention import attend, generator_of, suits_flash

# The tokens in one padded batch of documents, unless a single document is longer.
BATCH_TOKENS = {"cpu": 1 << 10, "cuda": 1 << 14}
# With dropout, the CPU's kernel stores all its scores, so it gets this many queries at a time.
CPU_DROPOUT_QUERIES = 64
# Flash attention's limits: its backward on some GPUs, and the size of a CUDA grid.
FLASH_MAX_HEAD_SIZE, FLASH_MAX_DOCUMENTS = 192, 65535

Offsets = NDArray[np.int64]


def attend_within_documents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor,
    dropout: float,
    seed: Tensor | None,
    *,
    scale: float,
) -> Tensor:
    """The inputs are [batch, heads, sequence, head]. Keys and values may have fewer heads.

    `documents`, [batch, sequence], has a run of equal ids for each document. It and the dropout's
    `seed` are on the host, so reading them doesn't wait for a GPU.
    """
    packed = [x.to(value.dtype).transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
    output: Tensor = _forward(*packed, documents, seed, dropout, scale)[0]
    return output.view(*documents.shape, *output.shape[1:]).transpose(1, 2)


@torch.library.custom_op("lockstep::document_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Tensor,
    seed: Tensor | None,
    dropout: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """On [tokens, heads, head]. Returns the output, then what backward needs: flash attention's
    log-sum-exp and RNG state, and a copy of the seed, which must never be drawn a second time."""
    offsets = _offsets(documents)
    seed = torch.tensor(0) if seed is None else seed.clone()
    with _seeded(seed, query.device), torch.autocast(query.device.type, enabled=False):
        if _suits_varlen_flash(query, offsets):
            inputs = map(_aligned, (query, key, value))
            output, lse, rng_state, *_ = torch.ops.aten._flash_attention_forward(
                *inputs, *_flash_lengths(offsets, query.device), dropout, True, False, scale=scale
            )
            return output.contiguous(), lse, rng_state, seed
        output, lse, rng_state, _ = _empty_outputs(query)
        for block in _blocks(offsets, query.device, dropout):
            mixed = _attend(block.gather(query, key, value), dropout, scale)
            output.index_copy_(0, block.targets, mixed.index_select(0, block.real).to(output.dtype))
        return output, lse, rng_state, seed


@_forward.register_fake
def _empty_outputs(query: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lse = query.new_empty(query.size(1), query.size(0), dtype=torch.float32)
    seed = torch.empty((), dtype=torch.int64, device="cpu")
    return query.new_empty(query.shape), lse, query.new_empty(2, dtype=torch.uint64), seed


@torch.library.custom_op("lockstep::document_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    inputs: list[Tensor],
    outputs: list[Tensor],
    documents: Tensor,
    dropout: float,
    scale: float,
) -> list[Tensor]:
    """The gradients of `inputs`: the query, the key and the value."""
    offsets, device = _offsets(documents), grad.device
    output, lse, rng_state, seed = outputs
    if _suits_varlen_flash(grad, offsets):
        tensors = map(_aligned, (grad, *inputs, output))
        lengths, unused = _flash_lengths(offsets, device), rng_state.new_empty(0)
        grads = torch.ops.aten._flash_attention_backward(
            *tensors, lse, *lengths, dropout, True, rng_state, unused, scale=scale
        )
        return [x.contiguous() for x in grads]
    totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs]
    with _seeded(seed, device), torch.autocast(device.type, enabled=False):
        for block in _blocks(offsets, device, dropout):
            leaves = block.gather(*inputs)
            padded = leaves[0].new_zeros(block.queries.numel(), *grad.shape[1:])
            padded.index_copy_(0, block.real, grad.index_select(0, block.targets).to(padded.dtype))
            with _autograd_inside_an_operator():
                mixed = _attend([x.requires_grad_() for x in leaves], dropout, scale)
                grads = torch.autograd.grad(mixed, leaves, padded)
            for total, rows, part in zip(totals, block.rows, grads, strict=True):
                total.index_add_(0, rows.flatten(), part.flatten(0, 1).float())  # padding adds 0
    return [total.to(grad.dtype) for total in totals]


@_backward.register_fake
def _empty_gradients(grad: Tensor, inputs: list[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, _, ctx.dropout, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    query, key, value, documents, *outputs = ctx.saved_tensors
    grads = _backward(grad, [query, key, value], outputs, documents, ctx.dropout, ctx.scale)
    return *grads, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def _offsets(documents: Tensor) -> Offsets:
    """Where each document starts among all the tokens, and where the last one ends."""
    ids = documents.numpy()
    starts = np.ones(ids.shape, bool)
    starts[:, 1:] = ids[:, 1:] != ids[:, :-1]
    return np.append(np.flatnonzero(starts), ids.size)


def _suits_varlen_flash(query: Tensor, offsets: Offsets) -> bool:
    head_size = query.size(-1)
    fits = head_size % 8 == 0 and head_size <= FLASH_MAX_HEAD_SIZE
    return query.is_cuda and suits_flash(query) and fits and len(offsets) <= FLASH_MAX_DOCUMENTS


def _flash_lengths(offsets: Offsets, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    cu_seqlens = _to_device(offsets.astype(np.int32), device)
    longest = max(int(np.diff(offsets).max()), 2)  # 1 selects a kernel that is meant for decoding
    return cu_seqlens, cu_seqlens, longest, longest


def _aligned(x: Tensor) -> Tensor:
    """Flash attention takes any strides, such as a fused QKV's, that keep each head aligned."""
    aligned = x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.data_ptr() % 16)
    return x if aligned else x.clone(memory_format=torch.contiguous_format)


class _Block(NamedTuple):
    """Some documents, as indices of tokens. Each is padded by repeating its last token."""

    queries: Tensor  # [documents, positions]: the last columns of `keys`
    keys: Tensor
    real: Tensor  # which of the flattened `queries` aren't padding
    targets: Tensor  # the tokens that those are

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


def _blocks(offsets: Offsets, device: torch.device, dropout: float) -> Iterator[_Block]:
    """Batches of documents from the longest down, in which padding at most doubles a length."""
    order = np.argsort(-np.diff(offsets), kind="stable")
    starts, lengths = offsets[order, None], np.diff(offsets)[order, None]
    while len(starts):
        longest = int(lengths[0, 0])
        count = int((2 * lengths[: max(1, BATCH_TOKENS[device.type] // longest)] >= longest).sum())
        positions = np.arange(longest)
        tokens = starts[:count] + np.minimum(positions, lengths[:count] - 1)
        is_real = positions < lengths[:count]
        step = CPU_DROPOUT_QUERIES if dropout and device.type == "cpu" else longest
        for first in range(0, longest, step):
            queries, real = tokens[:, first : first + step], is_real[:, first : first + step]
            parts = queries, tokens[:, : first + step], np.flatnonzero(real), queries[real]
            yield _Block(*(_to_device(part, device) for part in parts))
        starts, lengths = starts[count:], lengths[count:]


def _attend(gathered: list[Tensor], dropout: float, scale: float) -> Tensor:
    """Causal attention of a gathered block. Returns [documents × positions, heads, head]."""
    query, key, value = (x.transpose(1, 2) for x in gathered)
    mask = None
    if earlier := key.size(2) - query.size(2):
        mask = query.new_ones(query.size(2), key.size(2), dtype=torch.bool).tril(earlier)
    mixed = attend(query, key, value, mask, dropout, causal=mask is None, scale=scale)
    return mixed.transpose(1, 2).flatten(0, 1)


def _to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@contextlib.contextmanager
def _seeded(seed: Tensor, device: torch.device) -> Iterator[None]:
    """Inside, dropout draws from `seed`. Afterwards the device's generator is as it was."""
    generator = generator_of(device)
    state = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def _autograd_inside_an_operator() -> Iterator[None]:
    """PyTorch turns autograd off inside an operator, and has no public way to turn it back on."""
    autograd = torch._C._parse_dispatch_key("AutogradFunctionality")
    assert autograd is not None
    with (
        torch._C._SetExcludeDispatchKeyGuard(autograd, False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch.enable_grad(),
    ):
        yield
