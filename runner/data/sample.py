"""What a sample and a data set are."""

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from runner.config.batches import Cut

IGNORE = -100  # the label of a position that takes no part in the loss
DECODER_START = 0  # the token with which an encoder-decoder model's decoder begins

Sample = Mapping[str, NDArray[Any]]  # `tokens` and `labels`, and whatever else a model reads
Samples = dict[str, NDArray[Any]]  # a batch: its samples' arrays, stacked, and their `sample_ids`


class SharedSamples(Samples):
    """One dp rank's samples of a global batch, and the `cut` that gave it those."""

    def __init__(self, samples: Samples, cut: Cut) -> None:
        super().__init__(samples)
        self.cut = cut


def cut_of(samples: Samples, micro_batch: int, dp: int) -> Cut:
    """The global batch that `samples` belong to. Of a plain dict, each rank has as many."""
    if isinstance(samples, SharedSamples):
        return samples.cut
    return Cut(len(samples["sample_ids"]) * dp, micro_batch, dp)


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Sample: ...
