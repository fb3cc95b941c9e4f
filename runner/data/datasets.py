"""The training, validation and test sets of a run. Sample i depends on i alone.

    sources -> `data.split` -> windows or packed records -> blended, shuffled -> the sample format

Held-out sets skip the blend. With `data.provider`, the user's data sets replace all but the last
step.
"""

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runner.config.data import DataConfig
from runner.config.references import load_reference
from runner.config.schema import Config
from runner.config.timeline import Progress
from runner.data.blending import Mixture, TrainingSet, plan_mixtures
from runner.data.preprocessing.corpus import Corpus
from runner.data.preprocessing.input_files import SPLITS
from runner.data.records import WholeRecords
from runner.data.sample import IGNORE, Dataset, Sample
from runner.data.sample_format import SampleFormat, text_format
from runner.data.token_files import Source, Span, Stream, TokenFiles
from runner.errors import InputError
from runner.tokenizers.tokenizer import Tokenizer


class SampleCounts(NamedTuple):
    """How many samples the whole run will read from each part."""

    train: int
    valid: int
    test: int


class Datasets(NamedTuple):
    format: SampleFormat
    train: Dataset | None  # read in order, and from its start again if it is too short
    valid: Dataset | None
    test: Dataset | None
    named: Mapping[str, Dataset] = {}
    epochs: Sequence[str] = ()  # how often the run reads each of its sources, in words
    warnings: Sequence[str] = ()
    epoch_size: int = 0  # the samples of one pass over the training data


class Windows:
    """A token stream as windows of `seq_len` + 1 tokens at a stride of `seq_len`.

    With `keeps_tail`, the tokens after the last whole window make one more, which is padded.
    """

    def __init__(
        self, stream: Stream, data: DataConfig, files: TokenFiles, keeps_tail: bool
    ) -> None:
        self.stream, self.length, self.files = stream, data.seq_len, files
        self.keeps_tail = keeps_tail
        self.isolate_documents, self.reset_positions = data.isolate_documents, data.reset_positions

    def __len__(self) -> int:
        whole, tail = divmod(max(len(self.stream) - 1, 0), self.length)
        return whole + (self.keeps_tail and tail > 0)

    def __getitem__(self, index: int) -> Sample:
        start, stop = index * self.length, (index + 1) * self.length + 1
        spans = list(self.stream.between(start, min(stop, len(self.stream))))
        sample = self._read(spans)
        for span in spans:
            self.files.check_unchanged(span.file)
        if (missing := stop - len(self.stream)) > 0:
            sample = {name: np.pad(values, (0, missing), "edge") for name, values in sample.items()}
            sample["labels"][-missing:] = IGNORE
        return sample

    def _read(self, spans: Sequence[Span]) -> Sample:
        parts = [(self.files.open(file), start, stop) for file, start, stop in spans]
        tokens = np.concatenate([file.tokens.read(a, b) for file, a, b in parts], dtype=np.int64)
        in_prompt = np.concatenate([file.in_prompt(a, b) for file, a, b in parts])
        sample = {"tokens": tokens[:-1], "labels": np.where(in_prompt, IGNORE, tokens)[1:]}
        if self.isolate_documents:
            begins = [np.append(True, file.begins_document(a + 1, b)) for file, a, b in parts]
            is_first = np.concatenate(begins)[:-1]
            documents = sample["documents"] = is_first.cumsum() - 1
            if self.reset_positions:
                sample["positions"] = np.arange(len(is_first)) - np.flatnonzero(is_first)[documents]
        return sample

    def describe(self) -> str:
        return f"{len(self.stream):,} tokens in {len(self):,} samples"

    def why_empty(self) -> str:
        return (
            f"is shorter than one sample: it has {len(self.stream):,} tokens, and "
            f"data.seq_len={self.length} takes {self.length + 1}; add data, or lower data.seq_len"
        )


Packed = Windows | WholeRecords  # by `data.packing`


def build_datasets(
    config: Config,
    corpus: Corpus,
    counts: SampleCounts,
    mixtures: Sequence[Mixture] = (),
    format: SampleFormat | None = None,
) -> Datasets:
    """Reads no tokens. `mixtures` are the blend weights of a resumed run.

    `format` is that of the run's objective. By default it is the model's `text_format`.
    """
    format = format or text_format(config)
    data, files = config.data, TokenFiles(corpus.every_source)
    format.check_ids(corpus)
    format.check_corpus(corpus)
    packs_records = corpus.packing(data) == "records"
    if packs_records and any(phase.seq_len for phase in data.phases):
        raise InputError(
            "data.phases can't change seq_len under data.packing=records, which would pack the "
            "records anew and repeat some; use data.packing=stream, or one data.seq_len"
        )

    def packed(
        streams: Sequence[Stream], seed: int, seq_len: int, keeps_tail: bool = False
    ) -> Packed:
        stream = Stream(span for stream in streams for span in stream.spans)
        if packs_records:
            return format.records(stream, data, files, corpus.tokenizer.eod, seed)
        return Windows(stream, data.model_copy(update={"seq_len": seq_len}), files, keeps_tail)

    def held_out(streams: Sequence[Stream]) -> Packed:
        return packed(streams, 0, data.seq_len, data.score_tail and not format.full_windows)

    def named_set(source: Source) -> Packed:
        if not (packs_records and _is_prose_beside_prompts(source, corpus)):
            return held_out([_stream(source)])
        isolated = data.model_copy(update={"isolate_documents": True, "reset_positions": True})
        return Windows(_stream(source), isolated, files, data.score_tail)

    def finished(dataset: Dataset) -> Dataset:
        return format.from_text(dataset, corpus.tokenizer)

    warnings = [
        f"{name}: {losses}"
        for name, records in (whole_records(format, data, corpus) if packs_records else ())
        if (losses := records.losses())
    ]
    named = {
        name: finished(_long_enough(named_set(source), source.name))
        for name, source in corpus.named.items()
    }
    if data.provider is not None:
        train, valid, test = provided_datasets(config, corpus.tokenizer, counts, format)
        epochs = [f"{counts.train / len(train):.3g} epochs of data.provider"] if train else []
        return Datasets(format, train, valid, test, named, epochs, epoch_size=len(train or ()))
    trains, *others = zip(*(_split(s, data.split) for s in corpus.sources), strict=True)
    valid, test = (finished(part) if len(part) else None for part in map(held_out, others))
    if not data.split[0]:
        return Datasets(format, None, valid, test, named, warnings=warnings)
    names = [source.name for source in corpus.sources]
    names.append(", ".join(names))
    mixtures = mixtures or plan_mixtures(config, corpus, Progress())
    used = [-1] if mixtures[-1].weights is None else range(len(trains))

    @functools.cache
    def parts_of(seq_len: int) -> list[Packed]:
        """Each source's training samples, and last those of all joined."""
        groups = [*([stream] for stream in trains), trains]
        parts = [packed(streams, config.data_seed, seq_len) for streams in groups]
        for number in used:
            _long_enough(parts[number], f"the training share (data.split) of {names[number]}")
        return parts

    repeats = format.repeats
    mixtures = [mixture._replace(start=mixture.start // repeats) for mixture in mixtures]
    parts, distinct = parts_of(data.seq_len), TrainingSet(parts_of, mixtures, config)
    epochs = [
        _epochs(names[n], parts[n], distinct.epochs(n, counts.train // repeats)) for n in used
    ]
    epoch_size = repeats * sum(len(parts[number]) for number in used)
    train = finished(distinct if repeats == 1 else _Repeated(distinct, repeats))
    return Datasets(format, train, valid, test, named, epochs, warnings, epoch_size)


def whole_records(
    format: SampleFormat, data: DataConfig, corpus: Corpus
) -> Iterator[tuple[str, WholeRecords]]:
    """All records of each source, by its name."""
    files = TokenFiles(corpus.every_source)
    for source in corpus.every_source:
        if not _is_prose_beside_prompts(source, corpus):
            yield source.name, format.records(_stream(source), data, files, corpus.tokenizer.eod, 0)


def provided_datasets(
    config: Config, tokenizer: Tokenizer, counts: SampleCounts, format: SampleFormat
) -> Iterator[Dataset | None]:
    """The three data sets of `data.provider`, with None for an empty one."""
    assert config.data.provider is not None
    provider = load_reference("data.provider", config.data.provider)
    parts = provider(config, tokenizer, counts)
    if not isinstance(parts, tuple | list) or len(parts) != 3:
        raise InputError(
            f"data.provider={config.data.provider} must return three data sets: for training, "
            "validation and test. The last two may be None"
        )
    for part in parts:
        if part is not None and len(part):
            yield (checked := _Provided(part, format))
            checked[0]  # most faults show in the first sample, before any worker starts
        else:
            yield None


class _Repeated:
    """Each sample of an endless data set, so many `times` in a row."""

    def __init__(self, dataset: Dataset, times: int) -> None:
        self.sample, self.times = functools.lru_cache(1)(dataset.__getitem__), times

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> Sample:
        return self.sample(index // self.times)


@dataclass(frozen=True)
class _Provided:
    """A user's data set, whose samples can only be checked as they come."""

    dataset: Dataset
    format: SampleFormat

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        return self.format.from_provider(self.dataset[index], index)


def _epochs(name: str, part: Packed, passes: float) -> str:
    return (
        f"{passes:,.{2 if passes >= 1 else 4}f} epochs of {name}, whose training share has "
        f"{part.describe()}"
    )


def _stream(source: Source) -> Stream:
    return Stream(Span(file, 0, summary.tokens) for file, summary in source.parts)


def _split(source: Source, shares: Sequence[float]) -> list[Stream]:
    """A source's own validation or test files stand for that share, which goes to training."""
    own = [source.splits.get(name) for name in SPLITS]
    left = [0 if split else share for split, share in zip(own, shares, strict=True)]
    if shares[0] or not any(left):
        left[0] += sum(share for split, share in zip(own, shares, strict=True) if split)
    cut = _stream(source).split(left)
    return [_stream(split) if split else part for split, part in zip(own, cut, strict=True)]


def _is_prose_beside_prompts(source: Source, corpus: Corpus) -> bool:
    """A fine-tuning run's `data.valid` of plain text, such as a book, is scored in windows."""
    is_named = any(source is named for named in corpus.named.values())
    return is_named and corpus.has_prompts and not source.summary.prompt_tokens


def _long_enough(part: Packed, name: str) -> Packed:
    if not len(part):
        raise InputError(f"{name} {part.why_empty()}")
    return part
