"""`task=plan`: the legal layouts of the configured model on a cluster, best first."""

import atexit
import contextlib
import gc
import logging
from collections.abc import Iterator

from runner.config.request import Request
from runner.config.task import Purpose
from runner.job.prepare import prepare_job
from runner.tasks import Task
from runner.tools.plan.layouts import on_one_device, plan_problems

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A plan makes many objects and little garbage, and would spend seconds looking for it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # or the search would only be put off until now
        # Left frozen, Triton's objects are never freed, and its bindings list them as leaks.
        atexit.register(gc.unfreeze)
        gc.enable()


@_collector_paused()
def main(request: Request) -> None:
    job = prepare_job(Request(on_one_device(request.config), request.typed))
    from runner.tools.plan.report import plan_report

    log.info("%s", plan_report(request, job))


TASK = Task(main, plan_problems, Purpose.ESTIMATE)
