"""`task=plan`: the legal layouts of the configured model on a cluster, best first."""

import atexit
import contextlib
import gc
import logging
from collections.abc import Iterator
from dataclasses import replace

from runner.config.request import Request
from runner.config.task import Purpose
from runner.errors import InputError
from runner.job.prepare import prepare_job
from runner.tasks import Task
from runner.tools.plan.layouts import legal_configs, on_one_device, plan_problems

log = logging.getLogger(__name__)


def problems(request: Request) -> Iterator[str]:
    yield from plan_problems(request)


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
    from runner.assembly import get_model
    from runner.distributed.mesh import Mesh
    from runner.job.automatic import with_planned_choices
    from runner.tools.plan.estimate import estimates
    from runner.tools.plan.report import ranked, report
    from runner.tools.plan.state import OptimizerUsage
    from runner.train.optimizer import build_optimizer, match_groups

    request = request.replace({"model": job.config.model})
    request = replace(request, config=with_planned_choices(request.config))
    if groups := job.config.optim.groups:
        match_groups(groups, get_model(job.config, Mesh(job.config.parallel, device="meta")).names)
    slots = OptimizerUsage.of(build_optimizer, job.config.optim)
    if not (plan := ranked(estimates(legal_configs(request), job.tokenizer, slots))):
        raise InputError(
            f"every layout on plan.devices={request.config.plan.devices} has more pipeline stages "
            "than the model has layers; try fewer devices, or a larger train.global_batch"
        )
    log.info("%s", report(request, plan))


TASK = Task(main, problems, Purpose.ESTIMATE)
