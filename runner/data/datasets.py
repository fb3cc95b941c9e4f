"""Data sets: sample i is a function of i and nothing else."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.config.data import DataConfig
from runner.config.references import load_reference
from runner.config.schema import Config
from runner.config.task import task_named
from runner.data.indexed import BIN, IndexedDataset, beside
from runner.data.preprocessing.corpus import Corpus, Source
from runner.data.sample import IGNORE, Dataset, Sample
from runner.data.shuffle import shuffled_index
from runner.data.span_corruption import with_span_corruption
from runner.data.stream import Span, Stream
from runner.data.tokenizers.tokenizer import Tokenizer
from runner.errors import InputError

MOST_OPEN = 128  # indexed data sets, of two or three files each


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
    epochs: Sequence[str] = ()  # how often the run reads each of its sources, in words


DatasetProvider = Callable[[Config, Tokenizer, SampleCounts], tuple[Dataset | None, ...]]


class Windows:
    """A token stream as windows of `seq_len` + 1 tokens at a stride of `seq_len`."""

    def __init__(
        self, stream: Stream, data: DataConfig, opener: Callable[[Path], IndexedDataset]
    ) -> None:
        self.stream, self.length, self.opener = stream, data.seq_len, opener
        self.isolate_documents = data.isolate_documents

    def __len__(self) -> int:
        return max(len(self.stream) - 1, 0) // self.length

    def __getitem__(self, index: int) -> Sample:
        spans = self.stream.between(index * self.length, (index + 1) * self.length + 1)
        parts = [(self.opener(prefix), start, stop) for prefix, start, stop in spans]
        tokens = np.concatenate([file.tokens.read(a, b) for file, a, b in parts], dtype=np.int64)
        in_prompt = np.concatenate([file.in_prompt(a, b) for file, a, b in parts])
        sample = {"tokens": tokens[:-1], "labels": np.where(in_prompt, IGNORE, tokens)[1:]}
        if self.isolate_documents:
            begins = [np.append(True, file.begins_document(a + 1, b)) for file, a, b in parts]
            sample["documents"] = np.concatenate(begins)[:-1].cumsum() - 1
        return sample


class Shuffled:
    """`length` samples of `dataset`, in a new order for each pass over it."""

    def __init__(self, dataset: Dataset, seed: int, length: int) -> None:
        self.dataset, self.seed, self.length = dataset, seed, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[shuffled_index(index, len(self.dataset), self.seed)]


class Blend:
    """Two data sets, each read in order. Of any first n samples, n × `share` are the first's."""

    def __init__(self, first: Dataset, second: Dataset, share: Fraction) -> None:
        self.first, self.second, self.share = first, second, share

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, index: int) -> Sample:
        before, after = round(index * self.share), round((index + 1) * self.share)
        return self.first[before] if after > before else self.second[index - before]


def blend(datasets: Sequence[Dataset], weights: Sequence[float]) -> Dataset:
    """Any number of data sets of one length, as a balanced tree of blends of two."""
    if len(datasets) == 1:
        return datasets[0]
    half = len(datasets) // 2
    share = Fraction(sum(map(Fraction, weights[:half])), sum(map(Fraction, weights)))
    first, second = blend(datasets[:half], weights[:half]), blend(datasets[half:], weights[half:])
    return Blend(first, second, share)


class Provided:
    """A user's data set, whose ids can only be checked as they come."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self.dataset, self.config = dataset, config

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        sample, name = self.dataset[index], f"data.provider={self.config.data.provider}"
        if not isinstance(sample, Mapping) or not {"tokens", "labels"} <= sample.keys():
            raise InputError(f"{name}: sample {index} must be a dict with tokens and labels")
        tokens, labels = (np.asarray(sample[key], np.int64) for key in ("tokens", "labels"))
        ids = np.append(tokens, labels[labels != IGNORE])
        _check_ids(f"{name}: sample {index}", int(ids.min()), int(ids.max()), self.config)
        return {**sample, "tokens": tokens, "labels": labels}


def build_datasets(config: Config, corpus: Corpus, counts: SampleCounts) -> Datasets:
    """Reads no tokens, so it is as quick for a terabyte as for a page."""
    data, opener = config.data, functools.lru_cache(MOST_OPEN)(IndexedDataset)
    for source in (*corpus.sources, *corpus.named.values()):
        for prefix, summary in source.parts:
            place = f"{source.name} ({beside(prefix, BIN).name})"
            _check_ids(place, summary.lowest, summary.highest, config)
        if source.summary.prompt_tokens and config.model.encoder_decoder:
            raise InputError(
                f"{source.name} has prompts and completions, but an encoder-decoder model learns "
                "by filling in spans of plain text; use a decoder, or set data.text_field"
            )

    def windows(streams: Sequence[Stream]) -> Windows:
        return Windows(Stream(span for stream in streams for span in stream.spans), data, opener)

    def finished(dataset: Dataset) -> Dataset:
        return with_span_corruption(dataset, config, corpus.tokenizer)

    named = {
        name: finished(_long_enough(windows([_stream(source)]), source.name))
        for name, source in corpus.named.items()
    }
    if data.provider is not None:
        train, valid, test = _provided(config, corpus.tokenizer, counts)
        epochs = [f"{counts.train / len(train):.3g} epochs of data.provider"] if train else []
        return Datasets(train, valid, test, named, epochs)
    trains, *others = zip(*(_stream(s).split(data.split) for s in corpus.sources), strict=True)
    valid, test = (finished(part) if len(part) else None for part in map(windows, others))
    if not data.split[0]:
        return Datasets(None, valid, test, named)
    names, weights = [source.name for source in corpus.sources], data.weights or [1.0]
    if data.weights is None:  # one stream, in which each path weighs by its size
        names, parts = [", ".join(names)], [windows(trains)]
    else:
        parts = [windows([stream]) for stream in trains]
    shuffled, epochs = [], []
    for number, (name, part, weight) in enumerate(zip(names, parts, weights, strict=True)):
        _long_enough(part, f"the training share (data.split) of {name}")
        shuffled.append(Shuffled(part, config.data_seed + (number << 64), counts.train))
        passes = counts.train * weight / sum(weights) / len(part)
        epochs.append(
            f"{passes:,.{2 if passes >= 1 else 4}f} epochs of {name}, whose training share has "
            f"{len(part.stream):,} tokens in {len(part):,} samples"
        )
    return Datasets(finished(blend(shuffled, weights)), valid, test, named, epochs)


def _stream(source: Source) -> Stream:
    return Stream(Span(prefix, 0, summary.tokens) for prefix, summary in source.parts)


def _provided(
    config: Config, tokenizer: Tokenizer, counts: SampleCounts
) -> Iterator[Dataset | None]:
    assert config.data.provider is not None
    provider: DatasetProvider = load_reference("data.provider", config.data.provider)
    parts = provider(config, tokenizer, counts)
    if not isinstance(parts, tuple | list) or len(parts) != 3:
        raise InputError(
            f"data.provider={config.data.provider} must return three data sets: for training, "
            "validation and test. The last two may be None"
        )
    for number, part in enumerate(parts):
        if part is not None and len(part):
            yield (checked := Provided(part, config))
            checked[0]  # most faults show in the first sample, before any worker starts
        elif number == 0 and not task_named(config.task).needs_weights:
            raise InputError(f"data.provider={config.data.provider} gave no training samples")
        else:
            yield None


def _long_enough(windows: Windows, name: str) -> Windows:
    if not len(windows):
        raise InputError(
            f"{name} is shorter than one sample: it has {len(windows.stream):,} tokens, and "
            f"data.seq_len={windows.length} takes {windows.length + 1}; "
            "add data, or lower data.seq_len"
        )
    return windows


def _check_ids(place: str, lowest: int, highest: int, config: Config) -> None:
    if lowest < 0:
        raise InputError(f"{place} holds the token id {lowest}, but ids start at 0")
    if (size := config.model.vocab_size) is not None and highest >= size:
        raise InputError(
            f"{place} holds the token id {highest}, beyond model.vocab_size={size}; set "
            f"data.tokenizer to the one that made it, or model.vocab_size to {highest + 1} or more"
        )
