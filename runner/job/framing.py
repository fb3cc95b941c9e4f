"""The keys that depend on what the data holds. `prepare_job` settles them in this order:

split_of_own_data   `data.split`, when a run is evaluated on a copy of its own data
with_framing        `data.packing`, and a `data.seq_len` that whole records fit into
with_known_length   a length in epochs or tokens per parameter, as samples or tokens
check_datasets      what shows only once the length is known
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from runner.assembly import parameter_count
from runner.config import keys
from runner.config.objective import completion_tokens
from runner.config.request import Request
from runner.config.rules import empty_phases, layout_problems, profile_problems
from runner.config.schema import Config
from runner.config.timeline import LENGTHS, Progress, seq_lens
from runner.data.datasets import Datasets, build_datasets, whole_records
from runner.data.iterators import sample_counts
from runner.data.preprocessing.corpus import Corpus, begin_token_of, check_named_fields
from runner.errors import InputError
from runner.train.objectives import sample_format_of
from runner.weights.sources.lockstep import LockstepCheckpoint

log = logging.getLogger(__name__)

MAX_FITTED = 8192  # tokens in a sample, for a new model whose positions are not given


def split_of_own_data(
    request: Request, corpus: Corpus, origin: LockstepCheckpoint | None
) -> dict[str, Any]:
    """For an evaluation of the run's own data in another place: the keys of its held-out part."""
    if origin is None or not request.config.purpose.needs_weights or request.is_set("data.split"):
        return {}
    saved = origin.peek().manifest
    if saved.data != corpus.fingerprint or "data.split" not in saved.config:
        return {}
    defaults = keys.values(Config())
    own = {key: saved.config[key] for key in ("data.split", "data.weights")}
    own |= {key: defaults[key] for key in ("data.score_tail", "eval.batches")}
    return {key: value for key, value in own.items() if not request.is_given(key)}


def with_framing(request: Request, corpus: Corpus, origin: LockstepCheckpoint | None) -> Request:
    """Fill in `data.packing`, and see to it that whole records fit into a sample."""
    check_named_fields(request.config.data, request.is_singled_out)
    sample_format_of(request.config).check_corpus(corpus)
    _refuse_held_out_prompts_in_windows(request, corpus, origin)
    request = request.replace({"data.packing": _packing(request, corpus, origin)})
    if request.config.data.holds == "prompts" and not request.config.model.max_positions:
        # Its default would otherwise grow with the length that is fitted to it.
        request = request.replace({"generate.max_tokens": completion_tokens(request.config)})
    config = request.config
    if problems := list(_keys_without_effect(request, corpus)):
        raise InputError.listing(problems)
    if config.data.packing != "records":
        return request
    format = sample_format_of(config)
    for name, records in whole_records(format, config.data, corpus):
        format.check_records(records, name)
    if len(seq_lens(config)) > 1:
        return request  # `build_datasets` refuses this
    if origin is not None and _reads_as_saved(request, corpus, origin):
        return request
    if not request.is_given("data.seq_len") and not (origin and origin.whole_state):
        request = _with_fitted_length(request, corpus)
    if not request.is_given("data.long_records") and config.data.long_records == "truncate":
        _refuse_large_losses(request, corpus)
    return request


def with_known_length(config: Config, corpus: Corpus) -> Config:
    """`config` with its length in steps, samples or tokens."""
    train, purpose = config.train, config.purpose
    if not purpose.reads_training_batches:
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
    if config.purpose.optimizes:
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


def _packing(request: Request, corpus: Corpus, origin: LockstepCheckpoint | None) -> str:
    """A run on plain text passes on `stream`, which was never a choice to cut prompts off."""
    if origin is not None and corpus.has_prompts and not request.is_given("data.packing"):
        saved = origin.peek().manifest
        if saved.data != corpus.fingerprint and not saved.state.get("has_prompts"):
            return "records"
    return corpus.packing(request.config.data)


def _refuse_held_out_prompts_in_windows(
    request: Request, corpus: Corpus, origin: LockstepCheckpoint | None
) -> None:
    """A run has one packing, and that of plain text would cut completions from their prompts."""
    if request.is_given("data.packing"):
        return
    if corpus.has_prompts or request.config.data.packing == "records":
        return
    accepted = (origin.peek().manifest.config.get("data.valid") if origin else None) or {}
    for name, source in corpus.named.items():
        if source.summary.prompt_tokens and name not in accepted:
            raise InputError(
                f"{source.name} has completions or conversations, but plain text in data.path is "
                "cut into windows, which would score them without their prompts. Score it in a "
                "task=eval of its own, as data.path; or set data.packing=records; or accept the "
                "windows with data.packing=stream"
            )


def _keys_without_effect(request: Request, corpus: Corpus) -> Iterator[str]:
    data = request.config.data
    for source in corpus.every_source if request.is_singled_out("data.bos") else ():
        begins = begin_token_of(data, corpus.tokenizer) is not None
        if any(meta.begins_documents != begins for meta in source.metas()):
            yield (
                f"data.bos has no effect on {source.name}, which was prepared otherwise; prepare "
                "it again, or leave the key out"
            )
    if data.packing == "stream" and request.is_singled_out("data.long_records"):
        yield "data.long_records has no effect: it needs data.packing=records"
    for name in ("isolate_documents", "reset_positions") if data.packing == "records" else ():
        if request.is_singled_out(f"data.{name}") and not getattr(data, name):
            yield (
                f"data.{name}=false needs data.packing=stream: conversations and completions are "
                "packed as whole records, each isolated and with positions from zero"
            )


def _reads_as_saved(request: Request, corpus: Corpus, origin: LockstepCheckpoint) -> bool:
    """Whether this resumes or evaluates a run on the samples that it has accepted already."""
    saved, data = origin.peek().manifest, request.config.data
    is_new_run = request.config.purpose.optimizes and not origin.whole_state
    then = saved.data, saved.config["data.seq_len"], saved.config.get("data.packing")
    return not is_new_run and then == (corpus.fingerprint, data.seq_len, data.packing)


def _with_fitted_length(request: Request, corpus: Corpus) -> Request:
    """Raise `data.seq_len` to the smallest multiple that loses little, as far as the model allows.

    The tokens in a step grow with it, so a rare long record gets one more multiple at most.
    """
    data, limit = request.config.data, request.config.model.max_positions or MAX_FITTED
    format = sample_format_of(request.config)
    longest = max((each.longest for _, each in whole_records(format, data, corpus)), default=0)
    enough = min(-(-longest // data.seq_len) * data.seq_len, limit)
    if enough <= data.seq_len:
        return request

    def loses_little(length: int) -> bool:
        sources = whole_records(format, data.model_copy(update={"seq_len": length}), corpus)
        return not any(records.loses_much() for _, records in sources)

    shorter = range(data.seq_len, enough, data.seq_len)
    length = min((bisect_left(shorter, True, key=loses_little) + 1) * data.seq_len, enough)
    if longest <= enough <= length + data.seq_len:
        length = enough
    if length == data.seq_len:
        return request
    log.info("data.seq_len=%d, for records of up to %s tokens", length, f"{longest:,}")
    request = request.replace({"data.seq_len": length})
    if problems := list(layout_problems(request.config)):
        raise InputError.listing(problems)
    return request


def _refuse_large_losses(request: Request, corpus: Corpus) -> None:
    data, positions = request.config.data, request.config.model.max_positions
    for name, records in whole_records(sample_format_of(request.config), data, corpus):
        if records.loses_much():
            fix = f"Set data.seq_len={records.longest} or more"
            if positions is not None and records.longest > positions:
                fix = f"The model has {positions} positions, so shorten the records"
            across = "; or cut across records with data.packing=stream" * (
                data.holds == "documents"
            )
            raise InputError(
                f"{name}: {records.losses()}. {fix}; or accept the loss with "
                f"data.long_records=truncate or drop{across}"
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
    counts = sample_counts(config, Progress())
    datasets = build_datasets(config, corpus, counts, format=sample_format_of(config))
    if config.data.provider and datasets.train is None and not config.purpose.needs_weights:
        raise InputError(f"data.provider={config.data.provider} gave no training samples")
    return datasets
