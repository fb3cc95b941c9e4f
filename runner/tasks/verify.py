"""`task=verify`: a few steps at the configured layout, against the same steps in one process."""

import logging
from collections.abc import Iterator

from runner.config.request import Request
from runner.config.task import Task
from runner.errors import RunError
from runner.job.prepare import prepare_job
from runner.tasks import train

log = logging.getLogger(__name__)


def problems(request: Request) -> Iterator[str]:
    yield from train.problems(request)


def main(request: Request) -> None:
    if request.config.model.attention_dropout:
        log.info("model.attention_dropout is turned off here, as its masks depend on the layout")
    job = prepare_job(request.replace({"model.attention_dropout": 0}))
    from runner.verification.verify import verify

    if differences := job.run(verify):
        raise RunError("this layout differs from one process:\n  " + "\n  ".join(differences))
    log.info("This layout matches one process.")


TASK = Task(main, problems, reads_data=True, optimizes=True, submittable=True)
