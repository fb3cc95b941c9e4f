"""Variable-length attention where there is no kernel for it: small blocks of ordinary attention."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.kernels.attention import attend
from runner.kernels.host import to_device, value_of

# The keys in one padded batch of documents, unless a single document has more.
BATCH_TOKENS = {"cpu": 1 << 10, "cuda": 1 << 14}
# A block that needs a mask has this many queries, so that masks grow only linearly with the keys.
MASKED_QUERIES = {"cpu": 128, "cuda": 512}
# With dropout, the CPU's kernel stores all its scores, so it gets this many queries at a time.
CPU_DROPOUT_QUERIES = 64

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


class Block(NamedTuple):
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
        mixed = attend(query, key, value, mask, dropout, causal=mask is None, scale=scale)
        return mixed.transpose(1, 2).flatten(0, 1)


def blocks(
    segments: Segments, window: int | None, device: torch.device, dropout: float
) -> Iterator[Block]:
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
            yield Block._make([*(to_device(part, device) for part in parts), window])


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
