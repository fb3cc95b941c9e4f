"""What each rank does in `task=eval`."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from runner.checkpoint.finding import Checkpoint
from runner.config.batches import micro_batch
from runner.config.timeline import Progress
from runner.data.iterators import DataIterators, HeldOut, Share
from runner.distributed.mesh import Mesh
from runner.errors import DivergedError, InputError
from runner.job.build import load_model, start_objective
from runner.job.layer_checks import HeadCheck
from runner.job.prepare import Job
from runner.pipeline.pipeline import Pipeline
from runner.train.benchmarks import prepare_benchmarks, score_benchmarks
from runner.train.benchmarks.base import Benchmark
from runner.train.divergence import explain_loss, overflowed_weight
from runner.train.objectives import sample_format_of

log = logging.getLogger(__name__)

OF_CROSS_ENTROPY = ("perplexity", "bits_per_byte")


class Scores(NamedTuple):
    sets: dict[str, dict[str, float]]  # by the prefix of their metrics, `eval.split` first
    accuracies: dict[str, float]  # by their names in metrics.jsonl
    generated: dict[str, object]  # by the names in `eval.generate`


def score(job: Job) -> Scores:
    """Read the data, whose faults should show before the ranks start, and then run them."""
    _held_out_sets(job, Share())
    benchmarks = prepare_benchmarks(job.config, job.tokenizer)
    return job.run(functools.partial(_score_on_rank, benchmarks))


def _score_on_rank(benchmarks: Sequence[Benchmark], job: Job, mesh: Mesh) -> Scores:
    model, weights = load_model(job, mesh, inference=True)
    pipeline = Pipeline(model)
    losses = _losses(job, pipeline, weights.checkpoint if weights else None)
    if cause := overflowed_weight(pipeline.model):  # a norm layer may hide it from the loss
        raise DivergedError(f"these weights have diverged: {cause}; use an earlier checkpoint")
    return Scores(losses, *score_benchmarks(benchmarks, pipeline, job.config))


def _losses(
    job: Job, pipeline: Pipeline, checkpoint: Checkpoint | None
) -> dict[str, dict[str, float]]:
    config, mesh = job.config, pipeline.model.mesh
    if not (sets := _held_out_sets(job, Share(mesh.dp.rank, mesh.dp.size))):
        return {}
    objective = start_objective(job, pipeline.model)
    objective.attach(pipeline)
    objective.load_for_evaluation(checkpoint)
    head, scores = HeadCheck(pipeline.model, config.model), {}
    for name, batches in sets.items():
        forward = functools.partial(objective.validate, batches, micro_batch(config))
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


def _held_out_sets(job: Job, share: Share) -> dict[str, HeldOut]:
    config = job.config
    data = DataIterators(config, job.data, Progress(), share, format=sample_format_of(config))
    found = data.held_out(config.eval.split) | data.named()
    if found or config.eval.benchmarks:
        return found
    raise InputError(
        f"data.split={list(config.data.split)} leaves no {config.eval.split} sample of "
        f"data.seq_len={config.data.seq_len}; "
        "data.split=[0,1,0] with eval.batches=null scores all of the data"
    )
