"""`train/checksum`: a number that depends on every bit of the weights, and not on the layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.distributed.groups import ProcessGroups
from runner.distributed.initial import key_of
from runner.distributed.placement import Shard
from runner.distributed.spans import span
from runner.kernels.reproducible import row_chunks
from runner.kernels.threads import all_threads
from runner.nn.dropout import GOLDEN_64, MIX_64

CHECKSUM = "train/checksum"
MODULUS = 1 << 48  # so that a float64, in JSON or in a tracker, holds the result
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


class Checksum:
    """The sum of each weight's bits times an odd number for its name and its global index.

    An odd factor is invertible, so a change to any one weight changes the sum.
    """

    def __init__(self, shards: Sequence[Shard], mesh: ProcessGroups) -> None:
        self.mesh = mesh
        self.parts = [_OwnRows(shard) for shard in shards if shard.first_copy]

    def __call__(self) -> dict[str, int]:
        """All ranks must call it."""
        with span("checksum", "optimizer"), all_threads():
            sums = [total for part in self.parts for total in part.sums()]
            mine = torch.stack(sums).sum() & (MODULUS - 1) if sums else 0.0
            by_rank = self.mesh.gather_scalars({"sum": mine})["sum"].tolist()
        return {CHECKSUM: sum(map(int, by_rank)) % MODULUS}


class _OwnRows:
    """The rows of a shard that this rank sums. Its replicas take the others."""

    def __init__(self, shard: Shard) -> None:
        first, *others = shard.box or (range(1),)
        share = shard.replicas.share(len(first))
        self.shard, self.rows = shard, slice(share.start, share.stop)
        self.keys = [
            _odd_keys(indices, key_of(shard.name, dim)).to(shard.value.device)
            for dim, indices in enumerate([first[self.rows], *others])
        ]

    def sums(self) -> list[Tensor]:
        value = torch.atleast_1d(self.shard.value)[self.rows]
        totals, done = [], 0
        for chunk in row_chunks(value.view(INTEGERS[value.itemsize])):
            terms = chunk.long()
            if value.itemsize == 8:  # the modulus would drop its upper bits
                terms = terms ^ (terms >> 32)
            for keys in reversed([self.keys[0][done : done + len(chunk)], *self.keys[1:]]):
                terms = (terms * keys).sum(-1)
            totals.append(terms)
            done += len(chunk)
        return totals


def _odd_keys(indices: range, seed: int) -> Tensor:
    keys = (torch.arange(len(indices)) + indices.start) * GOLDEN_64 + seed
    for _ in range(2):
        keys = (keys ^ (keys >> 29)) * MIX_64
    return (keys >> 16) | 1
