"""Iterators over one data-parallel rank's share of each batch.

They start from counts of consumed samples, and a sample depends only on its number, so a run
resumes on any layout without saving them. A thread prepares the next batch during each step.
"""

import itertools
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from runner.config import batches, keys
from runner.config.schema import Config
from runner.config.timeline import Progress, Timeline
from runner.data.blending import Mixture, Shuffled, plan_mixtures, sample_numbers
from runner.data.datasets import Datasets, SampleCounts, build_datasets
from runner.data.preprocessing.corpus import Corpus
from runner.data.sample import Dataset, Samples
from runner.data.sample_format import SampleFormat

T = TypeVar("T")

log = logging.getLogger(__name__)

FIXED_ORDER_SEED = 0


class Share(NamedTuple):
    """A data-parallel rank, and the size of its group."""

    rank: int = 0
    size: int = 1

    def of(self, positions: range) -> range:
        each = len(positions) // self.size
        return positions[self.rank * each : (self.rank + 1) * each]


@dataclass(frozen=True)
class HeldOut:
    """The samples of one evaluation. It can be read again, to evaluate the EMA weights too."""

    dataset: Dataset
    format: SampleFormat
    positions: range
    batch_size: int
    unit: int  # micro-batch × dp, to which the last batch is padded
    share: Share

    def __iter__(self) -> Iterator[Samples]:
        return prefetched(self._batches())

    def _batches(self) -> Iterator[Samples]:
        for start in self.positions[:: self.batch_size]:
            size = min(self.batch_size, -(-(self.positions.stop - start) // self.unit) * self.unit)
            samples = collate(self.dataset, self.share.of(range(start, start + size)))
            self.format.mask_padding(samples, samples["sample_ids"] >= self.positions.stop)
            yield samples


class DataIterators(NamedTuple):
    train: Iterator[Samples]
    valid: Iterator[dict[str, HeldOut]]  # for each validation, the sets by their metrics' prefix
    test: HeldOut | None


def build_train_valid_test_data_iterators(
    config: Config,
    corpus: Corpus,
    consumed: Progress,
    share: Share,
    mixtures: Sequence[Mixture] = (),
    valid_samples: int = 0,
    format: SampleFormat | None = None,
) -> DataIterators:
    """Iterators that continue from the `consumed` samples, whatever layout consumed them."""
    mixtures = mixtures or plan_mixtures(config, corpus, consumed)
    datasets = build_datasets(config, corpus, sample_counts(config, consumed), mixtures, format)
    train = prefetched(
        collate(datasets.train, sample_numbers(share.of(positions), config.data.skip))
        for positions in Timeline(config).batch_ranges(consumed)
        if datasets.train is not None
    )
    valid = _validations(config, datasets, valid_samples, share)
    test = held_out(config, datasets.test, datasets.format, share) if datasets.test else None
    return DataIterators(train, valid, test)


def sample_counts(config: Config, consumed: Progress) -> SampleCounts:
    end = Timeline(config).end(consumed)
    last, train = end.step, sample_numbers([end.samples - 1], config.data.skip)[0] + 1
    each = (config.eval.batches or 0) * config.train.global_batch
    validations = 1 if config.eval.fixed else last // (config.eval.every or last) + 1
    return SampleCounts(train, each * validations, each)


def held_out(
    config: Config,
    dataset: Dataset,
    format: SampleFormat,
    share: Share,
    consumed: int | None = None,
) -> HeldOut:
    """`eval.batches` of `dataset`: always the same samples, or those after `consumed`."""
    size = config.train.global_batch
    count = min(len(dataset), (config.eval.batches or len(dataset)) * size)
    seed, start = (FIXED_ORDER_SEED, 0) if consumed is None else (config.data_seed, consumed)
    order, unit = Shuffled(dataset, seed, start + count), batches.micro_batch(config) * share.size
    return HeldOut(order, format, range(start, start + count), size, unit, share)


def collate(dataset: Dataset, indices: Sequence[int]) -> Samples:
    samples = [dataset[index % len(dataset)] for index in indices]
    stacked = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    return stacked | {"sample_ids": np.array(indices, dtype=np.int64)}


def describe_data(
    config: Config,
    corpus: Corpus,
    consumed: Progress,
    mixtures: Sequence[Mixture],
    format: SampleFormat,
) -> None:
    """Log how many epochs the run takes, and warn of a split that is too short to evaluate."""
    data, counts = config.data, sample_counts(config, consumed)
    datasets = build_datasets(config, corpus, counts, mixtures, format)
    for line in datasets.epochs:
        log.info("the run takes %s", line)
    timeline = Timeline(config)
    for number, start in timeline.phase_starts(consumed).items() if data.phases else ():
        now = timeline.phases[number]
        log.info(
            "from step %d: batches of %d × %d tokens%s",
            *(start.step + 1, now.train.global_batch, now.data.seq_len),
            f", {keys.spell('data.weights', now.data.weights)}" if now.data.weights else "",
        )
    parts = {"validation": datasets.valid, "test": datasets.test}
    why = f"is shorter than one sample of data.seq_len={data.seq_len}"
    if corpus.packing(data) == "records":
        why = "has no record to learn from"
    for (name, part), share in zip(parts.items(), data.split[1:], strict=True):
        if share and part is None and data.provider is None:
            log.warning(
                "there will be no %s loss: its share of the data (data.split) %s", name, why
            )


def _validations(
    config: Config, datasets: Datasets, consumed: int, share: Share
) -> Iterator[dict[str, HeldOut]]:
    named = {
        f"valid/{name}": held_out(config, part, datasets.format, share)
        for name, part in datasets.named.items()
    }
    if datasets.valid is None:
        yield from itertools.repeat(named)
        return
    while True:
        after = None if config.eval.fixed else consumed
        valid = held_out(config, datasets.valid, datasets.format, share, after)
        yield {"valid": valid, **named}
        consumed += len(valid.positions)


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """`items`, made one ahead. Each has a thread of its own, so none is left waiting at the end."""

    def make(future: Future[T | None]) -> None:
        try:
            future.set_result(next(items, None))
        except BaseException as error:  # raised where its item is asked for
            future.set_exception(error)

    item = next(items, None)
    while item is not None:
        following: Future[T | None] = Future()
        threading.Thread(target=make, args=(following,), name="prefetch", daemon=True).start()
        yield item
        item = following.result()
