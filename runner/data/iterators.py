"""Iterators over one data-parallel rank's share of each batch.

They start from counts of consumed samples, and a sample depends only on its number, so a run
resumes on any layout without saving them. A thread prepares the next batch during each step.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import numpy as np

from runner.config import batches, keys
from runner.config.schema import Config
from runner.config.timeline import Progress, Timeline
from runner.data.blending import Mixture, next_number, sample_numbers, shuffled_index
from runner.data.datasets import SampleCounts, build_datasets
from runner.data.preprocessing.corpus import Corpus
from runner.data.sample import Dataset, Samples, SharedSamples
from runner.data.sample_format import SampleFormat

T = TypeVar("T")

log = logging.getLogger(__name__)

FIXED_ORDER_SEED = 0


class Share(NamedTuple):
    """A data-parallel rank, and the size of its group."""

    rank: int = 0
    size: int = 1

    def of(self, positions: range, micro_batch: int) -> tuple[range, batches.Cut]:
        """This rank's part of a global batch's `positions`, and how they were cut."""
        cut = batches.Cut(len(positions), micro_batch, self.size)
        return positions[cut.share(self.rank)], cut


class DataIterators:
    """Continues from the `consumed` samples, whatever layout consumed them."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        consumed: Progress,
        share: Share,
        mixtures: Sequence[Mixture] = (),
        format: SampleFormat | None = None,
    ) -> None:
        self.config, self.corpus, self.consumed, self.share = config, corpus, consumed, share
        counts = sample_counts(config, consumed)
        self.datasets = build_datasets(config, corpus, counts, mixtures, format)
        self.train = prefetched(self._training_batches())

    def _training_batches(self) -> Iterator[Samples]:
        timeline, progress, dataset = Timeline(self.config), self.consumed, self.datasets.train
        assert dataset is not None
        for positions in timeline.batch_ranges(progress):
            size = batches.micro_batch(timeline.config_at(progress), self.share.size)
            mine, cut = self.share.of(positions, size)
            yield SharedSamples(collate(dataset, sample_numbers(mine, self.config.data.skip)), cut)
            progress = timeline.after_step(progress, len(positions))

    def held_out(self, split: str, after: int | None = None) -> "dict[str, HeldOut]":
        """The "valid" or "test" set, if there is one, by its metrics' prefix."""
        dataset = self.datasets.valid if split == "valid" else self.datasets.test
        return {split: HeldOut(self, dataset, after)} if dataset else {}

    def named(self) -> "dict[str, HeldOut]":
        """The sets of `data.valid`, likewise."""
        return {f"valid/{name}": HeldOut(self, part) for name, part in self.datasets.named.items()}

    def describe(self) -> None:
        """Log how many epochs the run takes, and warn of a split that is too short to evaluate."""
        config, data, datasets = self.config, self.config.data, self.datasets
        for line in datasets.epochs:
            log.info("the run takes %s", line)
        timeline = Timeline(config)
        for number, start in timeline.phase_starts(self.consumed).items() if data.phases else ():
            now = timeline.phases[number]
            log.info(
                "from step %d: batches of %d × %d tokens%s",
                *(start.step + 1, now.train.global_batch, now.data.seq_len),
                f", {keys.spell('data.weights', now.data.weights)}" if now.data.weights else "",
            )
        parts = {"validation": datasets.valid, "test": datasets.test}
        why = f"is shorter than one sample of data.seq_len={data.seq_len}"
        if self.corpus.packing(data) == "records":
            why = "has no record to learn from"
        for (name, part), share in zip(parts.items(), data.split[1:], strict=True):
            if share and part is None and data.provider is None:
                log.warning(
                    "there will be no %s loss: its share of the data (data.split) %s", name, why
                )


class HeldOut:
    """`eval.batches` of a data set: always the same samples, or those `after` a number of them.

    It can be read again, to evaluate the EMA weights too.
    """

    def __init__(self, data: DataIterators, dataset: Dataset, after: int | None = None) -> None:
        config, self.format, self.share = data.config, data.datasets.format, data.share
        self.batch_size = config.train.global_batch
        self.micro_batch = batches.micro_batch(config, self.share.size)
        count = min(len(dataset), (config.eval.batches or len(dataset)) * self.batch_size)
        self.seed, start = (FIXED_ORDER_SEED, 0) if after is None else (config.data_seed, after)
        self.dataset, self.positions = dataset, range(start, start + count)

    def __iter__(self) -> Iterator[Samples]:
        return prefetched(self._batches())

    def _batches(self) -> Iterator[Samples]:
        stop, size = self.positions.stop, self.micro_batch
        for start in self.positions[:: self.batch_size]:
            # The last batch is padded to whole micro-batches, and to one for each rank.
            count = max(-(-min(self.batch_size, stop - start) // size), self.share.size)
            mine, cut = self.share.of(range(start, start + count * size), size)
            order = [shuffled_index(at % stop, len(self.dataset), self.seed) for at in mine]
            samples = collate(self.dataset, order) | {"sample_ids": np.array(mine, np.int64)}
            self.format.mask_padding(samples, samples["sample_ids"] >= stop)
            yield SharedSamples(samples, cut)


def sample_counts(config: Config, consumed: Progress) -> SampleCounts:
    end = Timeline(config).end(consumed)
    last, train = end.step, next_number(end.samples, config.data.skip)
    each = (config.eval.batches or 0) * config.train.global_batch
    validations = 1 if config.eval.fixed else last // (config.eval.every or last) + 1
    return SampleCounts(train, each * validations, each)


def collate(dataset: Dataset, indices: Sequence[int]) -> Samples:
    samples = [dataset[index % len(dataset)] for index in indices]
    stacked = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    return stacked | {"sample_ids": np.array(indices, dtype=np.int64)}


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
