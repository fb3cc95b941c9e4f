"""`task=train`: start a run, or resume it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from runner.config import keys
from runner.config.references import reference_problems
from runner.config.request import Request
from runner.config.rules import batch_problems, in_every_phase, training_problems
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.config.timeline import LENGTHS
from runner.job.host_memory import check_host_memory
from runner.job.prepare import job_problems, prepare_job
from runner.job.resume_checks import check_continuation
from runner.job.selection import source_of
from runner.launch.ranks import is_rank_0
from runner.tasks import Task
from runner.tracking.run_folder import exclusive, run_dir_problems
from runner.tracking.runs.records import JobRecords, JobSpec


def problems(request: Request) -> Iterator[str]:
    yield from in_every_phase(request.config, job_problems, batch_problems)
    yield from training_problems(request.config)
    yield from request.config.data.problems()
    yield from run_dir_problems(request.config.run_dir)
    yield from request.config.eval.problems()
    yield from request.config.tensorboard.problems()
    for reference in request.config.callbacks:
        yield from reference_problems("callbacks", reference)


def main(request: Request) -> float | None:
    """Returns the last validation loss."""
    job = prepare_job(request)
    check_host_memory(job.config)
    from runner.data.choices import prepare_choices
    from runner.inference.codec import Codec
    from runner.inference.prompts import named_prompts
    from runner.job.train import train
    from runner.train.callbacks.users import callback_classes

    codec = Codec.of(job.config.model, job.tokenizer)
    named_prompts("generate.during_training", job.config.generate.during_training, codec.encode)
    callback_classes(job.config)
    choices = prepare_choices(job.config, job.tokenizer)

    with exclusive(Path(job.config.run_dir)) if is_rank_0() else contextlib.nullcontext():
        # Another launch may have saved a checkpoint meanwhile.
        if (source := source_of(job.config)) and source.key == "run_dir":
            job = replace(job, source=source.fetched(job.config))
        check_continuation(job, choices)
        if is_rank_0():
            _record_extension(request.config)
        return job.run(functools.partial(train, choices=choices))


def _record_extension(config: Config) -> None:
    """Give the job record a longer run's length now, as the run may end without recording it."""
    records, values = JobRecords(Path(config.run_dir), config.task), keys.values(config)
    spec = records.read(JobSpec)
    if spec and any((values[key] or 0) > (spec.config.get(key) or math.inf) for key in LENGTHS):
        records.open(JobSpec(config=values, asked=spec.asked, swept=spec.swept, cwd=spec.cwd))


TASK = Task(main, problems, Purpose.TRAIN)
