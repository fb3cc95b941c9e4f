"""Launching a sweep's points, here or on Slurm. A single submitted run is a sweep of one point.

For `-m seed=1,2 run_dir=S`, Hydra's sweeper hands both points to `Sweep.run_batch`, which

1. validates them all, and gives them the folders `S/seed-1` and `S/seed-2` (`sweep_points.py`);
2. skips those that are queued, running or done, so that repeating a command resumes its sweep;
3. submits the rest (`submit.py`), or runs them here one after another.
"""

import contextlib
import json
import logging
import math
import os
import shlex
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import env_override
from omegaconf import DictConfig

from runner.cli import submit
from runner.cli.points import check_is_no_sweep
from runner.cli.run_local import run_task, warn_of_unused_keys
from runner.cli.sweep_points import PointConfigs, refusal, sweep_points
from runner.config import keys
from runner.config.references import SNAPSHOTS_VARIABLE, file_to_read
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import FolderLostError, InputError, RunError, SignalledError, details_of
from runner.files import output_problems
from runner.launch.code_snapshot import CodeSnapshot
from runner.launch.rank_info import rank_info_from_environment
from runner.launch.signals import recording_signals
from runner.tasks import task_named
from runner.tracking.logs import print_line
from runner.tracking.runs.points import RunPoint, label
from runner.tracking.runs.records import JobRecords, JobResult, JobSpec
from runner.tracking.runs.states import ACTIVE, JobState, states_of_records

log = logging.getLogger(__name__)

GRID_SWEEPERS = ("grid", "basic")


class Sweep:
    """`hydra_plugins` calls `run_batch` with each batch of points that the sweeper proposes."""

    def __init__(self, loader: ConfigLoader, whole: DictConfig) -> None:
        self.configs = PointConfigs(loader, whole)
        self.ended: dict[JobRecords, JobState] = {}
        self.folder: Path | None = None  # which holds the points' folders, once they are launched

    def run_batch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[float]:
        """Takes each point's overrides. Returns its validation loss, or infinity if it has none."""
        whole = self.configs.whole
        searches = whole.hydra.runtime.choices["hydra/sweeper"] not in GRID_SWEEPERS
        found, illegal = sweep_points(self.configs, batch, first_number)
        points = [point for point in found if point]
        # A search can propose other points after a wholly invalid batch, but a grid cannot.
        if illegal and not (whole.launcher.get("skip_invalid") is True and (points or searches)):
            raise refusal(illegal, len(points))
        for problem, names in illegal.items():
            log.warning("dropped %s: %s", "; ".join(names), problem)
        if points and points[0].request.config.purpose is Purpose.INSPECT:
            warn_of_unused_keys(points[0].request)
            run_task(points[0].request)
        elif points:
            if searches and not _gives_results(points[0].request.config):
                raise InputError(
                    "this sweeper needs each point's result; set launcher.wait=true, "
                    "and leave launcher.dry_run out"
                )
            self.folder = Path(points[0].request.config.run_dir).parent
            self.ended |= _launch(points, self.folder, in_sweep=True)
        if searches:  # it writes its findings there
            Path(whole.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        states = (point and self.ended.get(point.records) for point in found)
        return [s.loss if s and s.loss is not None else math.inf for s in states]

    def raise_failures(self) -> None:
        """Raise one error for all the points that ended without success."""
        if failures := _failures(self.ended):
            heading = f"{len(failures)} of {len(self.ended)} points didn't finish:"
            raise RunError("\n  ".join([heading, *failures]))


def submit_single(point: RunPoint) -> None:
    """Submit one run, or show it in a dry run."""
    if failures := _failures(_launch([point], Path(point.request.config.run_dir), in_sweep=False)):
        raise RunError(failures[0])


def _launch(points: Sequence[RunPoint], home: Path, in_sweep: bool) -> dict[JobRecords, JobState]:
    """Start the points that are due. Returns the states of all that it has waited for."""
    if rank_info_from_environment() is not None:
        raise InputError(
            "-m and launcher=slurm start their own processes; run them without torchrun or srun"
        )
    points = list({point.records: point for point in points}.values())
    first = points[0].request.config
    if problems := list(output_problems("run_dir", str(home), folder=True)):
        raise InputError.listing(problems)
    if problems := [*_shared_outputs(points), *(_unlike_others(points, home) if in_sweep else ())]:
        raise InputError.listing(problems)
    warn_of_unused_keys(*(point.request for point in points))
    on_slurm = [point for point in points if point.request.config.is_submitted]
    with submit.submission_lock(home, first.launcher) if on_slurm else contextlib.nullcontext():
        states = states_of_records(point.records for point in points)
        due = [point for point in points if _is_due(point, states[point.records], in_sweep)]
        submit.submit([p for p in due if p.request.config.is_submitted], states, home)
    _run_points([p for p in due if not p.request.config.is_submitted], states)
    if first.launcher.dry_run:
        return {}
    if on_slurm and not first.launcher.wait:
        folder = shlex.quote(f"run_dir={home}")
        log.info("To see the progress: python -m runner task=status %s", folder)
    elif on_slurm:
        submit.follow([point.records for point in on_slurm])
    return states_of_records(p.records for p in points if _gives_results(p.request.config))


def _failures(states: Mapping[JobRecords, JobState]) -> list[str]:
    return [
        f"{records.folder}: {state.summary}" + (f" (see {state.log})" if state.log else "")
        for records, state in states.items()
        if not state.is_success and state.state not in ACTIVE
    ]


def _unlike_others(points: Sequence[RunPoint], home: Path) -> Iterator[str]:
    """An existing point inherits what the command leaves out, and a new one would get defaults."""
    new = [p for p in points if p.records.is_training and not p.records.read(JobSpec)]
    if new and (left_out := {key: v for p in points for key, v in p.left_out.items()}):
        settings = " ".join(keys.spell(key, value) for key, value in left_out.items())
        yield (
            f"the points in {home} have {settings}, which this command leaves out, so its new "
            "points would differ from them; give those keys again"
        )
    elif new and not new[0].swept:
        check_is_no_sweep(new[0].request, home)


def _shared_outputs(points: Sequence[RunPoint]) -> Iterator[str]:
    """Points that write one path would replace each other's results."""
    outputs = Counter(
        (key, Path(path).expanduser().resolve())
        for config in (point.request.config for point in points)
        if (key := task_named(config.task).output_key) and (path := attrgetter(key)(config))
    )
    for (key, path), count in outputs.items():
        if count > 1 and not path.is_char_device() and not path.is_fifo():
            yield (
                f"{count} points would write {key}={path}; give each its own, as in "
                f"'{key}=${{run_dir}}/{path.name}'"
            )


def _gives_results(config: Config) -> bool:
    return not config.launcher.dry_run and (config.launcher.wait or not config.is_submitted)


def _is_due(point: RunPoint, state: JobState, in_sweep: bool) -> bool:
    if state.state not in ACTIVE and not _is_done(point, state, in_sweep):
        return True
    job = f" as job {state.slurm_id}" if state.slurm_id else ""
    log.info("%s is already %s%s", point.records.folder, state.state, job)
    if changes := point.changes():
        log.warning(
            "it keeps its earlier %s; for other values, choose another run_dir", ", ".join(changes)
        )
    if not point.request.config.launcher.dry_run:
        point.note_swept()
    return False


def _is_done(point: RunPoint, state: JobState, in_sweep: bool) -> bool:
    trains = point.records.is_training
    if trains and state.state == "finished":
        # Resubmitting would overwrite the config that produced these results.
        return not point.is_longer()
    # A single eval or export is always repeated, since the run that it reads may have advanced.
    may_be_skipped = (in_sweep or trains) and bool(state.config)
    return may_be_skipped and state.is_success and not point.changes()


def _run_points(points: Sequence[RunPoint], before: Mapping[JobRecords, JobState]) -> None:
    """A point that fails doesn't stop the others. A signal does."""
    for point in points:
        if point.request.config.launcher.dry_run:
            log.info("would run %s", point.records.folder)
    waiting = [point for point in points if not point.request.config.launcher.dry_run]
    if not waiting:
        return
    count, process = len(waiting), (socket.gethostname(), os.getpid())
    try:
        with _frozen_code([point.request.config for point in waiting]):
            for point in waiting:
                point.records.open(point.spec(before[point.records], process=process))
            while waiting:
                point = waiting.pop(0)
                log.info("\n== point %d of %d: %s", count - len(waiting), count, label(point.swept))
                with recording_signals() as signals:
                    _run_point(point)
                if signals:  # it came in the point's last step, so the point still finished
                    raise SignalledError(signals[0])
    except FolderLostError:
        waiting = []  # their folders may be another sweep's by now
        raise
    finally:
        with contextlib.suppress(OSError):  # a full disk must not hide the first error
            for point in waiting:  # they are no longer queued
                point.records.open(point.spec(before[point.records]))


def _run_point(point: RunPoint) -> None:
    records = point.records
    records.write(running := JobResult(state="running"))
    try:
        run_task(point.request, lambda result, _: records.write(result))
    except Exception as error:
        is_unrecorded = (records.read(JobResult) or running).state == running.state
        if isinstance(error, FolderLostError | SignalledError) or is_unrecorded:
            raise
        print_line(f"error: {details_of(error)}", sys.stderr)


@contextlib.contextmanager
def _frozen_code(configs: Sequence[Config]) -> Iterator[None]:
    """Read the user's code from a snapshot, so that later edits reach none of the points."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as parent:
        snapshot = CodeSnapshot(Path(parent), configs)
        snapshot.write()
        copies = {
            str(file_to_read(source)): str(snapshot.folder / copy)
            for source, copy in snapshot.moved.items()
        }
        sys.path.insert(0, str(snapshot.folder))  # the ranks inherit it, and the environment
        try:
            with env_override({SNAPSHOTS_VARIABLE: json.dumps(copies)}):
                yield
        finally:
            sys.path.remove(str(snapshot.folder))
