"""Converting a length in epochs or tokens per parameter to one in samples or tokens."""

import logging
import math
from fractions import Fraction

from runner.assembly import parameter_count
from runner.config import keys
from runner.config.batches import Progress
from runner.config.phase_rules import empty_phases
from runner.config.rules import profile_problems
from runner.config.schema import Config
from runner.config.task import task_named
from runner.config.timeline import LENGTHS, seq_lens
from runner.data.datasets import Datasets, build_datasets
from runner.data.iterators import sample_counts
from runner.data.preprocessing.corpus import Corpus
from runner.errors import InputError

log = logging.getLogger(__name__)


def with_known_length(config: Config, corpus: Corpus) -> Config:
    """`config` with its length in steps, samples or tokens."""
    train, task = config.train, task_named(config.task)
    if not (task.optimizes or task.replays_batches):  # it reads no training samples
        return _lasting(keys.replace(config, {"data.phases": []}), "train.steps", 1)
    if train.epochs is not None:
        samples = math.ceil(Fraction(str(train.epochs)) * _epoch_size(config, corpus))
        log.info("train.epochs=%g is %s samples", train.epochs, f"{samples:,}")
        if len(seq_lens(config)) == 1:
            return _lasting(config, "train.samples", samples)
        return _lasting(config, "train.tokens", samples * config.data.seq_len)
    if (ratio := train.tokens_per_parameter) is not None:
        tokens = math.ceil(Fraction(str(ratio)) * parameter_count(config))
        log.info("train.tokens_per_parameter=%g is %s tokens", ratio, f"{tokens:,}")
        return _lasting(config, "train.tokens", tokens)
    return config


def check_datasets(config: Config, corpus: Corpus) -> None:
    """Refuse what shows only once the length is known, and log the data's warnings."""
    problems = list(empty_phases(config))
    if task_named(config.task).optimizes:
        problems += profile_problems(config)
    if problems:
        raise InputError.listing(problems)
    datasets = _datasets(config, corpus)
    for warning in datasets.warnings:
        log.warning("%s", warning)
    if config.data.provider is not None and config.train.tokens and datasets.train is not None:
        ids = datasets.train[0].get("tokens")
        if ids is None or ids.dtype.kind == "f" or ids.size != config.data.seq_len:
            raise InputError(
                f"a length in tokens needs samples of data.seq_len={config.data.seq_len} token "
                f"ids, and data.provider={config.data.provider} gives others; use train.steps, "
                "train.samples or train.epochs"
            )


def _epoch_size(config: Config, corpus: Corpus) -> int:
    def in_a_run_of(steps: int) -> int:
        return _datasets(_lasting(config, "train.steps", steps), corpus).epoch_size

    size = in_a_run_of(1)
    if config.data.provider is not None and in_a_run_of(2) != size:
        raise InputError(
            f"data.provider={config.data.provider} makes as many samples as the run asks for, so "
            "it has no epochs; use train.steps or train.samples"
        )
    return size


def _lasting(config: Config, key: str, length: int) -> Config:
    return keys.replace(config, dict.fromkeys(LENGTHS) | {key: length})


def _datasets(config: Config, corpus: Corpus) -> Datasets:
    return build_datasets(config, corpus, sample_counts(config, Progress()))
