"""`task=eval`: the loss, perplexity and bits per byte of a checkpoint."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.batches import Progress
from runner.config.request import Request
from runner.config.rules import batch_problems
from runner.config.task import Task
from runner.errors import InputError
from runner.files import output_problems, write_atomically
from runner.job.prepare import Job, job_problems, prepare_job
from runner.launch.host_memory import check_host_memory
from runner.launch.ranks import is_rank_0

if TYPE_CHECKING:
    from runner.data.sample import Dataset
    from runner.parallel.mesh import Mesh

log = logging.getLogger(__name__)

OF_CROSS_ENTROPY = ("perplexity", "bits_per_byte")


def problems(request: Request) -> Iterator[str]:
    yield from job_problems(request.config)
    yield from batch_problems(request.config)
    yield from request.config.data.problems()
    yield from output_problems("eval.out", request.config.eval.out)


def main(request: Request) -> float:
    job = prepare_job(request)
    if job.origin is not None and not request.was_typed("data.path"):
        checkpoint = job.origin.peek()
        if checkpoint.manifest.data not in ("", job.data.fingerprint):
            log.warning("this is not the same data as %s was trained on", checkpoint.folder)
    check_host_memory(job.config)
    _datasets(job)
    scores = job.run(_score_all)
    reports = {name: _report(name, score) for name, score in scores.items()}
    if (out := job.config.eval.out) is not None and is_rank_0():
        Path(out).expanduser().parent.mkdir(parents=True, exist_ok=True)
        first = next(iter(reports.values()))
        write_atomically(
            Path(out).expanduser(), json.dumps({**first, "sets": reports}, indent=2) + "\n"
        )
        log.info("wrote %s", out)
    return next(iter(scores.values()))["loss"]


def _datasets(job: Job) -> "dict[str, Dataset]":
    from runner.data.datasets import build_datasets
    from runner.data.iterators import sample_counts

    config = job.config
    datasets = build_datasets(config, job.data, sample_counts(config, Progress()))
    chosen = {
        str(config.eval.split): datasets.valid if config.eval.split == "valid" else datasets.test
    }
    chosen |= {f"valid/{name}": dataset for name, dataset in datasets.named.items()}
    if found := {name: dataset for name, dataset in chosen.items() if dataset}:
        return found
    raise InputError(
        f"data.split={list(config.data.split)} leaves no {config.eval.split} sample of "
        f"data.seq_len={config.data.seq_len}; "
        "data.split=[0,1,0] with eval.batches=null scores all of the data"
    )


def _score_all(job: Job, mesh: "Mesh") -> dict[str, dict[str, float]]:
    from runner.config.batches import micro_batch
    from runner.data.iterators import Share, held_out
    from runner.job.build import start_model
    from runner.job.head_check import HeadCheck
    from runner.parallel.objective import LanguageModeling
    from runner.parallel.pipeline import Pipeline
    from runner.training.evaluate import evaluate

    config, share = job.config, Share(mesh.dp.rank, mesh.dp.size)
    pipeline = Pipeline(start_model(job, mesh))
    objective = LanguageModeling(byte_lengths=job.tokenizer.byte_lengths())
    head, scores = HeadCheck(pipeline.model, config.model), {}
    for name, dataset in _datasets(job).items():
        batches = held_out(config, dataset, share)
        scores[name] = evaluate(pipeline, batches, micro_batch(config), objective)
        if not scores[name]["tokens"]:
            raise InputError(
                f"no scored token of the {name} set has a label, so it has no loss. Prompts have "
                f"no labels, and may fill every sample of data.seq_len={config.data.seq_len}; "
                "raise that, set eval.batches=null, or check the data's completions"
            )
    if head.is_cross_entropy():
        return scores
    log.info("the model's loss is not a cross-entropy, so it has no perplexity or bits per byte")
    return {
        name: {key: value for key, value in score.items() if key not in OF_CROSS_ENTROPY}
        for name, score in scores.items()
    }


def _report(name: str, metrics: dict[str, float]) -> dict[str, float | None]:
    figures = {key: value for key, value in metrics.items() if isinstance(value, float)}
    text = "  ".join(f"{key.replace('_', ' ')} {value:.4f}" for key, value in figures.items())
    log.info("%s: %s  over %s tokens", name, text, f"{metrics['tokens']:,}")
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


TASK = Task(main, problems, needs_weights=True, reads_data=True, submittable=True)
