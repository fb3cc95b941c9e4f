"""`task=train`: start a run, or go on with it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from runner.config.request import Request
from runner.config.rules import batch_problems, training_problems
from runner.config.task import Task
from runner.job.origin import origin_of
from runner.job.prepare import job_problems, prepare_job
from runner.job.resume_checks import check_continuation
from runner.launch.ranks import is_rank_0
from runner.tracking.run_folder import exclusive, run_dir_problems


def problems(request: Request) -> Iterator[str]:
    yield from job_problems(request.config)
    yield from batch_problems(request.config)
    yield from training_problems(request.config)
    yield from request.config.data.problems()
    yield from run_dir_problems(request.config.run_dir)


def main(request: Request) -> float | None:
    """Returns the last validation loss."""
    job = prepare_job(request)
    from runner.generation.codec import Codec
    from runner.generation.inputs import named_prompts
    from runner.job.train import train

    codec = Codec.of(job.config.model, job.tokenizer)
    named_prompts("generate.during_training", job.config.generate.during_training, codec)

    with exclusive(Path(job.config.run_dir)) if is_rank_0() else contextlib.nullcontext():
        job = replace(job, origin=origin_of(job.config))  # another launch may have saved meanwhile
        check_continuation(job)
        return job.run(train)


TASK = Task(main, problems, reads_data=True, optimizes=True, owns_run_dir=True, submittable=True)
