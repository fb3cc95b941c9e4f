"""`task=plan`: the legal layouts of the configured model on a cluster, best first."""

import atexit
import gc
import logging

from runner.config.request import Request
from runner.config.task import Purpose
from runner.job.prepare import prepare_job
from runner.tasks import Task
from runner.tools.plan.layouts import on_one_device, plan_problems

log = logging.getLogger(__name__)


def main(request: Request) -> None:
    gc.disable()  # a plan makes many objects and little garbage, and would spend seconds looking
    try:
        job = prepare_job(Request(on_one_device(request.config), request.typed))
        from runner.tools.plan.report import plan_report

        log.info("%s", plan_report(request, job))
    finally:
        gc.freeze()  # or the search would only be put off until now
        # Left frozen, Triton's objects are never freed, and its bindings list them as leaks.
        atexit.register(gc.unfreeze)
        gc.enable()


TASK = Task(main, plan_problems, Purpose.ESTIMATE)
