"""Collecting the runs in a folder, each with its files and the state of its job."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.migrations import unrecorded_expressions
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.section import FILLED_IN, keys_with
from runner.config.sharing import EXPRESSIONS
from runner.tracking.reports.summaries import RunSummary, SweepSummary, saved_config
from runner.tracking.runs.records import JobRecords, JobSpec
from runner.tracking.runs.states import JobState, job_states, points_of


def run_dir_problems(request: Request) -> Iterator[str]:
    task, run_dir = request.config.task, Path(request.config.run_dir)
    try:
        if points_of(run_dir):
            return
        found = "holds no run or sweep" if run_dir.is_dir() else "is not a folder"
    except OSError as error:
        found = f"can't be read ({error.strerror})"
    if request.is_given("run_dir"):
        yield f"run_dir={run_dir} {found}; name the folder that a run or a sweep printed"
    else:
        yield f"task={task} needs run_dir, the folder of a run or a sweep, such as run_dir=outputs"


def collect_runs(run_dir: Path) -> SweepSummary:
    return SweepSummary(
        run_dir, [_summary(*item) for item in job_states(points_of(run_dir)).items()]
    )


def _summary(folder: Path, job: JobState) -> RunSummary:
    config = _with_choices(job.config, folder) if job.config else saved_config(folder)
    if job.config and EXPRESSIONS not in job.config:
        spec = JobRecords.primary(folder).read(JobSpec)
        config[EXPRESSIONS] = unrecorded_expressions(spec.asked if spec else {})
    point = RunSummary(
        folder, job.state, config, job.swept, job.cause, job.restarts, job.slurm_id, job.log
    )
    # A local training is recorded at its end, so its record may still have an earlier length.
    if job.config and (job.is_outdated or point.step > (point.last_step or point.step)):
        point = replace(point, config=config | saved_config(folder))
    # A folder may have been copied without its job's records.
    unrecorded = not job.config and job.state == "stopped"
    if unrecorded and point.step == point.last_step:
        return replace(point, state="finished", cause="")
    return point


def _with_choices(asked: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A job's config with what the run filled in. Until it has started, it lacks those keys."""
    left_open = [key for key in keys_with(FILLED_IN, Config) if asked.get(key) in (None, "auto")]
    saved = saved_config(folder) if left_open else {}
    chosen = {key: saved[key] for key in left_open if key in saved}
    return {key: value for key, value in asked.items() if key not in left_open} | chosen
