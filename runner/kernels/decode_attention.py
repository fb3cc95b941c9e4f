"""A decode step's attention, in which each row has one query and its own number of cached keys.

A mask could say so too, but flash attention takes none. Its variable-length form can instead be
told how many keys of each sequence to use. Each key head of each row is passed as one sequence,
with the query heads that share it as its queries, so the cache is read in place.

On a CPU, PyTorch's kernel goes through the cache once for each query head. `attend_by_groups` does
so once for each key head, which takes half as long.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runner.kernels import cpu
from runner.kernels.attention import suits_flash
from runner.kernels.document_attention import FLASH_MAX_DOCUMENTS
from runner.kernels.host import to_device

# Of one key head over all rows. With fewer, PyTorch's single kernel is faster than our several.
BY_GROUPS_MIN_ELEMENTS = 1 << 16


def suits_groups(query: Tensor, key: Tensor) -> bool:
    """The answer doesn't depend on how many of the heads a tp rank has."""
    is_large = key.numel() >= BY_GROUPS_MIN_ELEMENTS * key.size(1)
    return key.is_cpu and is_large and query.size(1) > key.size(1)


def attend_by_groups(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], *, scale: float
) -> Tensor:
    """`attend_to_prefixes` for a CPU. The scores and their softmax are in fp32."""
    rows, key_heads, longest, head_size = key.shape
    with torch._C.DisableTorchFunction():  # autocast would round the scores, and copy the values
        queries = query.to(key.dtype).float().reshape(rows, key_heads, -1, head_size)
        scores = (key.float() @ queries.mT).mT  # faster than with the keys on the right
        weights = torch.add(_hiding(tuple(lengths), longest), scores, alpha=scale).softmax(-1)
        return cpu.weighted_sums(weights, value).view(*query.shape[:-1], -1)


@functools.lru_cache(maxsize=2)
def _hiding(lengths: tuple[int, ...], longest: int) -> Tensor:
    """[rows, 1, 1, longest], to add to scores: -inf beyond each row's length."""
    is_beyond = torch.arange(longest) >= torch.tensor(lengths)[:, None, None, None]
    return torch.where(is_beyond, -torch.inf, 0.0)


def suits_decode_kernel(key: Tensor) -> bool:
    rows, heads, _, head_size = key.shape
    fits = head_size % 8 == 0 and rows * heads <= FLASH_MAX_DOCUMENTS
    return key.is_cuda and suits_flash(key) and fits


def attend_to_prefixes(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], *, scale: float
) -> Tensor:
    """Row i's query, [heads, 1, head], sees the first `lengths[i]` of its keys.

    `key` and `value` are the first positions of the cache's [rows, key heads, slot length, head].
    """
    rows, key_heads, longest, head_size = key.shape
    slot_length, group = key.stride(1) // head_size, query.size(1) // key_heads
    shape = (rows * key_heads * slot_length, 1, head_size)
    keys, values = (x.as_strided(shape, (head_size, head_size, 1)) for x in (key, value))
    queries = query.to(key.dtype).reshape(-1, 1, head_size).contiguous()
    *starts, used = _offsets(tuple(lengths), key_heads, group, slot_length, key.device)
    output, *_ = torch.ops.aten._flash_attention_forward(
        *(queries, keys, values, *starts, group, longest),
        *(0.0, False, False),  # no dropout, no causal mask, no debugging output
        scale=scale,
        seqused_k=used,
    )
    mixed: Tensor = output.view(query.shape)
    return mixed


@functools.lru_cache(maxsize=2)  # a step's layers all ask the same, or the same for their window
def _offsets(
    lengths: tuple[int, ...], key_heads: int, group: int, slot_length: int, device: torch.device
) -> tuple[Tensor, ...]:
    """Where each sequence's queries start, where its keys start, and how many of those it uses."""
    sequences = np.arange(len(lengths) * key_heads + 1)
    arrays = sequences * group, sequences * slot_length, np.repeat(lengths, key_heads)
    return tuple(to_device(array.astype(np.int32), device) for array in arrays)
