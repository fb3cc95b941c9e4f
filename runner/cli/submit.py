"""Sending points to Slurm, and following them."""

import contextlib
import json
import logging
import os
import re
import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from runner.cli import staging
from runner.config.launcher import LauncherConfig
from runner.errors import InputError
from runner.launch.slurm.code_snapshot import CodeSnapshot
from runner.launch.slurm.sbatch import MAX_ARRAY, Array, resources
from runner.runs.points import RunPoint
from runner.runs.records import JobRecords, JobSpec
from runner.runs.slurm_queue import UnreachableError
from runner.runs.states import ACTIVE, JobState, states_of_records
from runner.tracking.run_folder import exclusive

log = logging.getLogger(__name__)

SLURM = "slurm"  # the folder for scripts, logs and frozen code
LONGEST_PAUSE_S = 30


def turn(home: Path, launcher: LauncherConfig) -> contextlib.AbstractContextManager[None]:
    """Keeps two commands from both finding a point missing, and both submitting it."""
    if launcher.dry_run:
        return contextlib.nullcontext()
    if not shutil.which("sbatch"):
        raise InputError(
            "launcher=slurm needs sbatch, which isn't on the PATH; submit from a login node, or "
            "see the scripts with launcher.dry_run=true"
        )
    return exclusive(home / SLURM)


def submit(points: Sequence[RunPoint], before: Mapping[JobRecords, JobState], home: Path) -> None:
    if not points:
        return
    submission = _Submission(points, before, home)
    try:
        for array, members, tokenizing in submission.arrays():
            submission.hand_over(array, members, tokenizing)
    except InputError as refusal:
        left = [f"  {p.records.folder}" for p in points if p.records not in submission.submitted]
        done = [f"  job {job}  {records.folder}" for records, job in submission.submitted.items()]
        lines = [str(refusal), "Submitted:" if done else "Nothing was submitted.", *done]
        lines += [
            "Not submitted:",
            *left,
            "The same command, mended, submits only what is missing.",
        ]
        raise InputError("\n".join(lines)) from refusal


class _Submission:
    def __init__(
        self, points: Sequence[RunPoint], before: Mapping[JobRecords, JobState], home: Path
    ) -> None:
        self.points, self.before, self.folder = points, dict(before), home / SLURM
        self.name = re.sub(r"[^\w.-]+", "-", home.absolute().name)
        self.dry_run = points[0].request.config.launcher.dry_run
        self.submitted: dict[JobRecords, str] = {}
        self.inputs = {point.records: staging.inputs_key(point.request) for point in points}
        self.tokenizing = {
            key: replace(
                point, swept={}, auxiliary=JobRecords(self.folder / f"data-{key}", staging.TOKENIZE)
            )
            for key, point in {self.inputs[point.records]: point for point in points}.items()
            if staging.fetch_inputs(point.request)
        }
        self.before |= states_of_records(point.records for point in self.tokenizing.values())
        self.code = CodeSnapshot(self.folder, (point.request.config for point in points))
        if not self.dry_run:
            self.code.write()

    def arrays(self) -> Iterator[tuple[Array, Sequence[RunPoint], JobRecords | None]]:
        """Each with its points, and the job that they wait for, which comes earlier."""
        for point in self.tokenizing.values():
            if (state := self.before[point.records]).state in ACTIVE and state.slurm_id:
                self.submitted[point.records] = state.slurm_id
            else:
                needs = resources(point.request.replace({"task": "prepare"}).config)
                yield self._array([point], needs), [point], None
        groups: dict[tuple[str, str, JobRecords | None], list[RunPoint]] = defaultdict(list)
        for point in self.points:
            first = self.tokenizing.get(self.inputs[point.records])
            needs = resources(point.request.config)
            groups[point.records.task, json.dumps(needs), first.records if first else None] += [
                point
            ]
        for (_, written, after), group in groups.items():
            for start in range(0, len(group), MAX_ARRAY):
                members = group[start : start + MAX_ARRAY]
                job = self.submitted[after] if after else None
                yield replace(self._array(members, json.loads(written)), after=job), members, after

    def hand_over(
        self, array: Array, members: Sequence[RunPoint], after: JobRecords | None
    ) -> None:
        if self.dry_run:
            print(array.script())
            self.submitted |= {point.records: "JOB_ID" for point in members}
            return
        specs = [self._spec(point, after) for point in members]
        for point, spec in zip(members, specs, strict=True):
            point.records.open(spec)  # the job may start before sbatch has returned
        for point, spec, job in zip(members, specs, array.submit(), strict=True):
            output = os.path.relpath(self.folder / f"{job}.log", point.records.folder)
            point.records.write(spec.model_copy(update={"slurm_id": job, "log": output}))
            self.submitted[point.records] = job
            log.info(
                "job %s  %s", job, "tokenizes the data" if point.auxiliary else point.records.folder
            )

    def _array(self, members: Sequence[RunPoint], needs: dict[str, object]) -> Array:
        folders = [point.records.folder for point in members]
        return Array(
            self.name, members[0].records.task, folders, needs, self.code.folder, self.folder
        )

    def _spec(self, point: RunPoint, after: JobRecords | None) -> JobSpec:
        frozen = point.request.replace(self.code.redirections(point.request.config))
        return replace(point, request=frozen).spec(
            self.before[point.records],
            code=os.path.relpath(self.code.folder, point.records.folder),
            after=after and os.path.relpath(after.folder, point.records.folder),
        )


def status_command(home: Path) -> str:
    return f"python -m runner task=status {shlex.quote(f'run_dir={home}')}"


def follow(all_records: Sequence[JobRecords]) -> None:
    """Tell each change of state until all jobs are over. A single job's output is shown too."""
    told: dict[JobRecords, str] = {}
    waiting, shown, pause = list(all_records), 0, 0.5
    try:
        while waiting:
            time.sleep(pause)
            pause = min(pause * 1.05, LONGEST_PAUSE_S)  # the scheduler serves everyone
            try:
                states = states_of_records(waiting)
            except UnreachableError as error:
                log.warning("%s", error)
                continue
            for records, state in states.items():
                if len(all_records) == 1 and state.log and state.log.exists():
                    shown += _show(state.log, shown)
                if told.get(records) != state.state:
                    told[records] = state.state
                    log.info("%s: %s", records.folder, state.summary)
            waiting = [records for records, state in states.items() if state.state in ACTIVE]
    except KeyboardInterrupt:
        log.warning("the jobs go on; the same command follows them again, and scancel stops them")
        raise


def _show(output: Path, start: int) -> int:
    with output.open("rb") as file:
        file.seek(start)
        lines = b"".join(line for line in file if line.endswith(b"\n"))
    print(lines.decode(errors="replace"), end="", flush=True)
    return len(lines)
