"""`task=train`: start a run, or resume it."""

from collections.abc import Iterator

from runner.config.references import reference_problems
from runner.config.request import Request
from runner.config.rules import batch_problems, in_every_phase, training_problems
from runner.config.task import Purpose
from runner.job.host_memory import check_host_memory
from runner.job.prepare import job_problems, prepare_job
from runner.tasks import Task
from runner.tracking.run_folder import run_dir_problems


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
    from runner.job.train import launch

    return launch(job, request.config)


TASK = Task(main, problems, Purpose.TRAIN)
