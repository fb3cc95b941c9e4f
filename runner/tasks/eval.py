"""`task=eval`: the loss, perplexity, bits per byte and multiple-choice accuracy of a checkpoint."""

import functools
import json
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from runner.config import keys
from runner.config.batches import Progress
from runner.config.data import DataConfig
from runner.config.request import Request
from runner.config.rules import batch_problems
from runner.config.task import Purpose
from runner.errors import DivergedError, InputError
from runner.files import output_problems, write_atomically
from runner.job.prepare import Job, job_problems, prepare_job
from runner.launch.host_memory import check_host_memory
from runner.launch.ranks import is_rank_0
from runner.tasks import Task

if TYPE_CHECKING:
    from runner.data.choices import ChoiceSet
    from runner.data.sample import Dataset
    from runner.distributed.mesh import Mesh
    from runner.pipeline.pipeline import Pipeline

log = logging.getLogger(__name__)

OF_CROSS_ENTROPY = ("perplexity", "bits_per_byte")
OF_SAME_TOKENS = ("split", "seq_len", "cache_dir")  # the data keys that ask for no other text


class Scores(NamedTuple):
    sets: dict[str, dict[str, float]]  # by the prefix of their metrics, `eval.split` first
    accuracies: dict[str, float]  # by their names in metrics.jsonl


def problems(request: Request) -> Iterator[str]:
    yield from job_problems(request.config)
    yield from batch_problems(request.config)
    yield from request.config.data.problems()
    yield from request.config.eval.problems()
    yield from output_problems("eval.out", request.config.eval.out)


def main(request: Request) -> float | None:
    """Returns the first set's loss."""
    return next((score["loss"] for score in _evaluate(request).sets.values()), None)


def measure(request: Request) -> dict[str, Any]:
    sets, accuracies = _evaluate(request)
    losses = {f"{name}/{key}": v for name, score in sets.items() for key, v in score.items()}
    return _strict(losses | accuracies)


def _evaluate(request: Request) -> Scores:
    job = prepare_job(request)
    from runner.data.choices import prepare_choices

    _refuse_changed_data(request, job)
    check_host_memory(job.config)
    _datasets(job)
    scores = job.run(functools.partial(_score_all, prepare_choices(job.config, job.tokenizer)))
    for name, score in scores.sets.items():
        _show(name, score)
    for name, accuracy in scores.accuracies.items():
        log.info("%s %.4f", name, accuracy)
    if (out := job.config.eval.out) is not None and is_rank_0():
        reports = {name: _strict(score) for name, score in scores.sets.items()}
        result = {**next(iter(reports.values()), {}), **_strict(scores.accuracies), "sets": reports}
        Path(out).expanduser().parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(out).expanduser(), json.dumps(result, indent=2) + "\n")
        log.info("wrote %s", out)
    return scores


def _refuse_changed_data(request: Request, job: Job) -> None:
    """The held-out part of a run's files is held out only while they are as they were."""
    chosen = (f"data.{name}" for name in DataConfig.model_fields if name not in OF_SAME_TOKENS)
    may_differ = job.config.checkpoint.allow_data_change or any(map(request.is_given, chosen))
    if job.origin is None or may_differ:
        return
    checkpoint = job.origin.peek()
    if "data.path" not in checkpoint.manifest.config and not job.config.eval.choices:
        raise InputError(
            f"{checkpoint.folder} is an export, which doesn't name the data that it was trained "
            "on; set data.path"
        )
    if checkpoint.manifest.data not in ("", job.data.fingerprint):
        raise InputError(
            f"{keys.spell('data.path', job.config.data.path)} has changed since "
            f"{checkpoint.folder} was trained on it, so its held-out part may hold training text. "
            "Give data.path to score other data, or set checkpoint.allow_data_change=true"
        )


def _datasets(job: Job) -> "dict[str, Dataset]":
    from runner.data.datasets import build_datasets
    from runner.data.iterators import sample_counts

    config = job.config
    datasets = build_datasets(config, job.data, sample_counts(config, Progress()))
    chosen = {
        str(config.eval.split): datasets.valid if config.eval.split == "valid" else datasets.test
    }
    chosen |= {f"valid/{name}": dataset for name, dataset in datasets.named.items()}
    found = {name: dataset for name, dataset in chosen.items() if dataset}
    if found or config.eval.choices:
        return found
    raise InputError(
        f"data.split={list(config.data.split)} leaves no {config.eval.split} sample of "
        f"data.seq_len={config.data.seq_len}; "
        "data.split=[0,1,0] with eval.batches=null scores all of the data"
    )


def _score_all(choices: "Mapping[str, ChoiceSet]", job: Job, mesh: "Mesh") -> Scores:
    from runner.job.build import start_model
    from runner.pipeline.pipeline import Pipeline
    from runner.train.choice_scoring import choice_accuracies
    from runner.train.divergence import overflowed_weight

    pipeline = Pipeline(start_model(job, mesh))
    losses = _losses(job, pipeline)
    if cause := overflowed_weight(pipeline.model):  # a norm layer may hide it from the loss
        raise DivergedError(f"these weights have diverged: {cause}; use an earlier checkpoint")
    return Scores(losses, choice_accuracies(pipeline, choices, job.config))


def _losses(job: Job, pipeline: "Pipeline") -> dict[str, dict[str, float]]:
    from runner.config.batches import micro_batch
    from runner.data.iterators import Share, held_out
    from runner.job.layer_checks import HeadCheck
    from runner.train.divergence import explain_loss
    from runner.train.evaluate import evaluate
    from runner.train.objectives.base import LanguageModeling, objective_of

    config, dp = job.config, pipeline.model.mesh.dp
    objective = objective_of(config, pipeline.model.mesh)
    if config.model.objective is None:
        objective = LanguageModeling(byte_lengths=job.tokenizer.byte_lengths())
    head, scores = HeadCheck(pipeline.model, config.model), {}
    for name, dataset in _datasets(job).items():
        batches = held_out(config, dataset, Share(dp.rank, dp.size))
        forward = functools.partial(evaluate, pipeline, batches, micro_batch(config), objective)
        scores[name] = forward()
        if not scores[name]["tokens"]:
            raise InputError(
                f"no scored token of the {name} set has a label, so it has no loss. Prompts have "
                f"no labels, and may fill every sample of data.seq_len={config.data.seq_len}; "
                "raise that, set eval.batches=null, or check the data's completions"
            )
        if not math.isfinite(loss := scores[name]["loss"]):
            raise DivergedError(
                f"the {name} loss is {loss}: {explain_loss(pipeline.model, forward)}; use an "
                "earlier checkpoint" + (", or precision=bf16" * (config.precision.name == "fp16"))
            )
    if head.is_cross_entropy():
        return scores
    log.info("the model's loss is not a cross-entropy, so it has no perplexity or bits per byte")
    return {
        name: {key: value for key, value in score.items() if key not in OF_CROSS_ENTROPY}
        for name, score in scores.items()
    }


def _show(name: str, metrics: Mapping[str, float]) -> None:
    figures = {key: value for key, value in metrics.items() if isinstance(value, float)}
    text = "  ".join(f"{key.replace('_', ' ')} {value:.4f}" for key, value in figures.items())
    unit = "samples" if "samples" in metrics else "tokens"
    log.info("%s: %s  over %s %s", name, text, f"{metrics[unit]:,}", unit)


def _strict(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


TASK = Task(main, problems, Purpose.EVALUATE, output_key="eval.out", measure=measure)
