"""What a sample and a data set are."""

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

IGNORE = -100  # the label of a position that takes no part in the loss
DECODER_START = 0  # the token with which an encoder-decoder model's decoder begins

Sample = Mapping[str, NDArray[Any]]  # `tokens` and `labels`, and whatever else a model reads
Samples = dict[str, NDArray[Any]]  # a batch: its samples' arrays, stacked, and their `sample_ids`


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Sample: ...
