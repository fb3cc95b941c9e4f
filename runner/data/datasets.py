"""Data sets: sample i is a function of i and nothing else."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runner.config.errors import InputError
from runner.config.references import load_reference
from runner.config.schema import Config
from runner.data.corpus import Corpus
from runner.data.objectives import with_objective
from runner.data.shuffle import shuffled_index
from runner.data.tokenizer import Tokenizer

IGNORE = -100  # the label of a position that takes no part in the loss

Sample = Mapping[str, NDArray[Any]]  # `tokens` and `labels`, and whatever else a model reads


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Sample: ...


class SampleCounts(NamedTuple):
    """How many samples the whole run will read from each part."""

    train: int
    valid: int
    test: int


class Datasets(NamedTuple):
    train: Dataset | None  # read in order, and from its start again if it is too short
    valid: Dataset | None
    test: Dataset | None
    named: Mapping[str, Dataset] = {}


DatasetProvider = Callable[[Config, Tokenizer, SampleCounts], tuple[Dataset | None, ...]]


class Windows:
    """A token stream as windows of `length` + 1 tokens at a stride of `length`."""

    def __init__(self, tokens: NDArray[Any], length: int) -> None:
        self.tokens, self.length = tokens, length

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.length

    def __getitem__(self, index: int) -> Sample:
        window = self.tokens[index * self.length : (index + 1) * self.length + 1].astype(np.int64)
        return {"tokens": window[:-1], "labels": window[1:]}


class Shuffled:
    """`length` samples of `dataset`, in a new order for each pass over it."""

    def __init__(self, dataset: Dataset, seed: int, length: int) -> None:
        self.dataset, self.seed, self.length = dataset, seed, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[shuffled_index(index, len(self.dataset), self.seed)]


def build_datasets(config: Config, corpus: Corpus, counts: SampleCounts) -> Datasets:
    data = config.data
    if data.provider is not None:
        provider: DatasetProvider = load_reference("data.provider", data.provider)
        train, valid, test = provider(config, corpus.tokenizer, counts)
        return Datasets(train, valid, test)
    edges = [
        round(len(corpus.tokens) * edge / sum(data.split)) for edge in (0, *accumulate(data.split))
    ]
    parts = [Windows(corpus.tokens[start:stop], data.seq_len) for start, stop in pairwise(edges)]
    if data.split[0] and not len(parts[0]):
        raise InputError(
            f"the training data is shorter than one sample of data.seq_len={data.seq_len}"
        )
    train, valid, test = (part if len(part) else None for part in parts)
    shuffled = train and Shuffled(train, config.data_seed, counts.train)
    first, second, third = (
        part and with_objective(part, config, corpus.tokenizer) for part in (shuffled, valid, test)
    )
    return Datasets(first, second, third)
