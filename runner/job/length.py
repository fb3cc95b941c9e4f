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
    """`config` with its length in steps, samples or tokens. It checks the data sets too."""
    train, task = config.train, task_named(config.task)
    if not (task.optimizes or task.replays_batches):
        config = _lasting(keys.replace(config, {"data.phases": []}), "train.steps", 1)
        _datasets(config, corpus)
        return config
    epoch_size = None
    if train.epochs is not None:
        epoch_size = _datasets(_lasting(config, "train.steps", 1), corpus).epoch_size
        samples = math.ceil(Fraction(str(train.epochs)) * epoch_size)
        log.info("train.epochs=%g is %s samples", train.epochs, f"{samples:,}")
        if len(seq_lens(config)) == 1:
            config = _lasting(config, "train.samples", samples)
        else:
            config = _lasting(config, "train.tokens", samples * config.data.seq_len)
    elif (ratio := train.tokens_per_parameter) is not None:
        tokens = math.ceil(Fraction(str(ratio)) * parameter_count(config))
        log.info("train.tokens_per_parameter=%g is %s tokens", ratio, f"{tokens:,}")
        config = _lasting(config, "train.tokens", tokens)
    if problems := [*empty_phases(config), *profile_problems(config)]:
        raise InputError.listing(problems)
    datasets = _datasets(config, corpus)
    if config.data.provider is not None:
        _check_provider(config, datasets, epoch_size)
    return config


def _lasting(config: Config, key: str, length: int) -> Config:
    return keys.replace(config, dict.fromkeys(LENGTHS) | {key: length})


def _datasets(config: Config, corpus: Corpus) -> Datasets:
    return build_datasets(config, corpus, sample_counts(config, Progress()))


def _check_provider(config: Config, datasets: Datasets, epoch_size: int | None) -> None:
    name, fix = f"data.provider={config.data.provider}", "use train.steps or train.samples"
    if epoch_size not in (None, datasets.epoch_size):
        raise InputError(
            f"{name} makes as many samples as the run asks for, so it has no epochs; {fix}"
        )
    if config.train.tokens is not None and datasets.train is not None:
        tokens = datasets.train[0].get("tokens")
        if tokens is None or tokens.dtype.kind == "f" or tokens.size != config.data.seq_len:
            raise InputError(
                f"a length in tokens needs samples of data.seq_len={config.data.seq_len} token "
                f"ids, and {name} gives others; {fix}"
            )
