"""`task=verify`: a few steps at the configured layout, against one process.

Under `train.exact` with `checkpoint.branch`, it replays that run's recorded steps instead.
"""

import functools
import logging

from runner.config.request import Request
from runner.config.task import Purpose
from runner.errors import RunError
from runner.job.prepare import prepare_job
from runner.tasks import Task, train

log = logging.getLogger(__name__)


def main(request: Request) -> None:
    config = request.config
    if config.train.exact and config.checkpoint.branch is not None:
        return _replay(request)
    if config.model.attention_dropout and not config.train.exact:
        log.info("model.attention_dropout is turned off here, as its masks depend on the layout")
        request = request.replace({"model.attention_dropout": 0})
    job = prepare_job(request)
    from runner.tools.verify.verify import verify

    if differences := job.run(verify):
        raise RunError("this layout differs from one process:\n  " + "\n  ".join(differences))
    log.info("This layout matches one process%s.", ", bit for bit" if config.train.exact else "")
    return None


def _replay(request: Request) -> None:
    job = prepare_job(request)
    from runner.tools.verify.replay import plan_replay, replay

    limit = request.config.verify.steps if request.is_given("verify.steps") else None
    job, recorded = plan_replay(job, limit)
    if difference := job.run(functools.partial(replay, recorded)):
        raise RunError(difference)
    log.info("All %d steps match the recorded checksums, bit for bit.", len(recorded.rows))


TASK = Task(main, train.problems, Purpose.REHEARSE)
