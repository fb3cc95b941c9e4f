"""What the tasks that look at runs share: the runs' files, joined with their jobs' states."""

from collections.abc import Iterator
from pathlib import Path

from runner.config.request import Request
from runner.launch.states import job_states, points_of
from runner.tracking.points import Point, Sweep, saved_config


def run_dir_problems(request: Request) -> Iterator[str]:
    task, run_dir = request.config.task, Path(request.config.run_dir)
    try:
        if points_of(run_dir):
            return
        found = "holds no run or sweep" if run_dir.is_dir() else "is not a folder"
    except OSError as error:
        found = f"can't be read ({error.strerror})"
    if request.was_typed("run_dir"):
        yield f"run_dir={run_dir} {found}; name the folder that a run or a sweep printed"
    else:
        yield f"task={task} needs run_dir, the folder of a run or a sweep, such as run_dir=outputs"


def survey(run_dir: Path) -> Sweep:
    points = [
        Point(
            folder=folder,
            state=job.state,
            config=job.config or saved_config(folder),
            swept=job.swept,
            cause=job.cause,
            restarts=job.restarts,
            slurm_id=job.slurm_id,
            log=job.log,
        )
        for folder, job in job_states(points_of(run_dir)).items()
    ]
    return Sweep(run_dir, points)
