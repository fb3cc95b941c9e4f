"""A shuffle that needs no index: any position's sample is found in constant time and memory."""

import hashlib

from runner.data.sample import Dataset, Sample

ROUNDS = 4


class Shuffled:
    """`length` samples of `dataset`, in a new order for each epoch."""

    def __init__(self, dataset: Dataset, seed: int, length: int) -> None:
        self.dataset, self.seed, self.length = dataset, seed, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[shuffled_index(index, len(self.dataset), self.seed)]


def shuffled_index(position: int, size: int, seed: int) -> int:
    """Where `position` lands when `size` items are read over and over, reshuffled on each pass."""
    epoch, index = divmod(position, size)
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    while True:  # a Feistel network permutes 2 × `half` bits; walk its cycle until inside `size`
        left, right = divmod(index, 1 << half)
        for turn in range(ROUNDS):
            digest = hashlib.blake2b(b"%d %d %d %d" % (seed, epoch, turn, right), digest_size=8)
            left, right = right, left ^ int.from_bytes(digest.digest(), "little") % (1 << half)
        if (index := left << half | right) < size:
            return index
