"""Initial weights as a function of the seed and the parameter's name, whatever the layout."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runner.distributed.groups import Group

# Values are drawn in blocks of whole rows, so that a rank draws little more than it keeps.
# Changing this changes every run's initial weights.
BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Initial:
    """A normal distribution. With the default `std`, a constant."""

    mean: float = 0.0
    std: float = 0.0

    def fill(
        self,
        out: Tensor,
        box: tuple[range, ...],
        shape: tuple[int, ...],
        key: int,
        peers: Group | None = None,
    ) -> None:
        """Fill `out` with the slice `box` of the random tensor of `shape` that `key` seeds.

        A row can only be drawn whole. So `peers`, which hold other columns of the same rows and
        make the same call, take turns to draw the blocks and broadcast them.
        """
        if self.std == 0:
            out.fill_(self.mean)
            return
        if not shape:
            out, box, shape = out.view(1), (range(1),), (1,)
        rows, columns = box[0], tuple(slice(part.start, part.stop) for part in box[1:])
        height = max(1, BLOCK_ELEMENTS // math.prod(shape[1:]))
        tops = range(rows.start // height * height, rows.stop, height)
        if peers is None or peers.handle is None or len(tops) == 1:
            peers = Group()

        def draw(index: int) -> Tensor:
            top = tops[index]
            size, skipped = (min(height, rows.stop - top), *shape[1:]), max(0, rows.start - top)
            if index % peers.size != peers.rank:
                return out.new_empty(size, dtype=torch.float32)[skipped:]
            block = np.random.default_rng([key, top]).standard_normal(size, dtype=np.float32)
            return torch.from_numpy(block[skipped:])

        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:  # NumPy draws without the GIL
            for first in range(0, len(tops), threads * peers.size):
                indices = range(len(tops))[first : first + threads * peers.size]
                for index, block in zip(indices, list(pool.map(draw, indices)), strict=True):
                    block = block.to(out.device)
                    peers.broadcast_(block, index % peers.size)
                    start = max(0, tops[index] - rows.start)
                    out[start : start + len(block)] = block[:, *columns] * self.std + self.mean


@dataclass(frozen=True)
class LogOfUniform(Initial):
    """The logarithm of a uniform distribution. It is for small tensors, as it draws them whole."""

    low: float = 1.0
    high: float = 1.0

    def fill(
        self,
        out: Tensor,
        box: tuple[range, ...],
        shape: tuple[int, ...],
        key: int,
        peers: Group | None = None,
    ) -> None:
        values = np.log(np.random.default_rng(key).uniform(self.low, self.high, shape))
        out.copy_(
            torch.from_numpy(values[*(slice(r.start, r.stop) for r in box)].astype(np.float32))
        )


def key_of(*counters: int | str) -> int:
    """A well-mixed number below 2^63 that depends on nothing but `counters`."""
    digest = hashlib.blake2b(repr(counters).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
