"""Initial weights as a function of the seed and the parameter's name, whatever the layout."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Values are drawn in blocks of whole rows, so that a rank draws little more than it keeps.
# Changing this changes every run's initial weights.
BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Initial:
    """A normal distribution. With the default `std`, a constant."""

    mean: float = 0.0
    std: float = 0.0

    def fill(self, out: Tensor, box: tuple[range, ...], shape: tuple[int, ...], key: int) -> None:
        """Write the part `box` of the tensor of `shape` that `key` determines into `out`."""
        if self.std == 0:
            out.fill_(self.mean)
            return
        if not shape:
            out, box, shape = out.view(1), (range(1),), (1,)
        rows, columns = box[0], tuple(slice(part.start, part.stop) for part in box[1:])
        height = max(1, BLOCK_ELEMENTS // math.prod(shape[1:]))
        for top in range(rows.start // height * height, rows.stop, height):
            start, stop = max(top, rows.start), min(top + height, rows.stop)
            generator = np.random.default_rng([key, top])
            block = generator.standard_normal((stop - top, *shape[1:]), dtype=np.float32)
            mine = torch.from_numpy(block[(slice(start - top, None), *columns)])
            out[start - rows.start : stop - rows.start] = mine * self.std + self.mean


def key_of(*counters: int | str) -> int:
    """A well-mixed number below 2^63 that depends on nothing but `counters`."""
    digest = hashlib.blake2b(repr(counters).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
