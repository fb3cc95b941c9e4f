"""`task=eval`: the loss, perplexity, bits per byte and benchmark scores of a checkpoint."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config import keys
from runner.config.data import DataConfig
from runner.config.request import Request
from runner.config.rules import batch_problems
from runner.config.task import Purpose
from runner.errors import InputError
from runner.files import output_problems, write_atomically
from runner.job.host_memory import check_host_memory
from runner.job.prepare import Job, job_problems, prepare_job
from runner.launch.ranks import is_rank_0
from runner.tasks import Task

if TYPE_CHECKING:
    from runner.job.evaluate import Scores

log = logging.getLogger(__name__)

OF_SAME_TOKENS = ("split", "seq_len", "cache_dir")  # the data keys that ask for no other text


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
    sets, accuracies, _ = _evaluate(request)
    losses = {f"{name}/{key}": v for name, score in sets.items() for key, v in score.items()}
    return _strict(losses | accuracies)


def _evaluate(request: Request) -> "Scores":
    job = prepare_job(request)
    from runner.job.evaluate import score

    _refuse_changed_data(request, job)
    check_host_memory(job.config)
    scores = score(job)
    for name, metrics in scores.sets.items():
        _show(name, metrics)
    for name, accuracy in scores.accuracies.items():
        log.info("%s %.4f", name, accuracy)
    if (out := job.config.eval.out) is not None and is_rank_0():
        reports = {name: _strict(metrics) for name, metrics in scores.sets.items()}
        first = next(iter(reports.values()), {})
        result: dict[str, object] = {**first, **_strict(scores.accuracies), "sets": reports}
        result |= {"generated": scores.generated} if scores.generated else {}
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
    if "data.path" not in checkpoint.manifest.config and not job.config.eval.benchmarks:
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


def _show(name: str, metrics: Mapping[str, float]) -> None:
    figures = {key: value for key, value in metrics.items() if isinstance(value, float)}
    text = "  ".join(f"{key.replace('_', ' ')} {value:.4f}" for key, value in figures.items())
    unit = "samples" if "samples" in metrics else "tokens"
    log.info("%s: %s  over %s %s", name, text, f"{metrics[unit]:,}", unit)


def _strict(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


TASK = Task(main, problems, Purpose.EVALUATE, output_key="eval.out", measure=measure)
