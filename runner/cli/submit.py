"""Submitting points to Slurm, and following them under `launcher.wait=true`.

1. All that the points need is downloaded here, as a compute node may be offline.
2. The code is copied to a snapshot, from which the jobs run.
3. Data that isn't in the cache gets a tokenizing job on CPUs.
4. Points with equal resources become one job array, which waits for its tokenizing job.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from runner.config.launcher import LauncherConfig
from runner.config.request import Request
from runner.errors import CommandError, InputError, RunError
from runner.job.prepare import fetch
from runner.job.teacher import fetch_teacher
from runner.launch.code_snapshot import CodeSnapshot
from runner.launch.slurm import exclusion, scontrol
from runner.launch.slurm.sbatch import (
    BatchJob,
    Resources,
    Submitted,
    resources,
    tokenizing_resources,
    warn_of_ignored_variables,
)
from runner.launch.slurm.sizes import size_warning
from runner.resolve.stored import has_teacher
from runner.tracking.run_folder import exclusive
from runner.tracking.runs.points import RunPoint
from runner.tracking.runs.records import TOKENIZE, Exclusions, JobRecords, JobResult, JobSpec
from runner.tracking.runs.states import ACTIVE, JobState, SlurmUnreachableError, states_of_records
from runner.weights.selection import named_source

log = logging.getLogger(__name__)

FILES_POLL_S = 0.5
# Slurm's controller serves the whole cluster, so the pause between queries doubles to a limit.
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 30
SLURM = "slurm"  # the folder for scripts, logs and code snapshots
RANK_MODULE = "runner.cli.slurm_rank"


def submission_lock(
    home: Path, launcher: LauncherConfig
) -> contextlib.AbstractContextManager[object]:
    """Keep two commands from both finding a point missing, and both submitting it."""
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
    warn_of_ignored_variables()
    for warning in filter(None, dict.fromkeys(size_warning(point.request) for point in points)):
        log.warning("%s", warning)
    submission = _Submission(points, before, home)
    try:
        submission.submit_all()
    except (CommandError, OSError) as error:
        submitted = submission.submitted
        lines = [str(error), "Submitted:" if submitted else "Nothing was submitted."]
        lines += [f"  job {job}  {records.folder}" for records, (job, _) in submitted.items()]
        lines.append("Not submitted:")
        lines += [f"  {p.records.folder}" for p in points if p.records not in submitted]
        lines.append("Once that is fixed, the same command submits only what is missing.")
        kind = InputError if isinstance(error, InputError) else RunError
        raise kind("\n".join(lines)) from error


def follow(all_records: Sequence[JobRecords]) -> None:
    """Log each change of state until all jobs have ended. A single job's output is shown too."""
    states: dict[JobRecords, JobState] = {}
    waiting, shown_bytes, all_recorded = list(all_records), 0, False
    queried_at, pause = time.monotonic(), FIRST_PAUSE_S
    try:
        while waiting:
            time.sleep(FILES_POLL_S)
            if not all_recorded and all(map(_has_recorded_its_end, waiting)):
                all_recorded, queried_at, pause = True, time.monotonic(), FIRST_PAUSE_S
            changed = {}
            if time.monotonic() >= queried_at + pause:
                changed = _changed_states(waiting, states)
                queried_at, pause = time.monotonic(), min(2 * pause, LONGEST_PAUSE_S)
                states |= changed
            if len(all_records) == 1 and (state := states.get(all_records[0])) and state.log:
                shown_bytes += _show_new_lines(state.log, shown_bytes)
            for records, state in changed.items():
                log.info("%s: %s", records.folder, state.summary)
            waiting = [r for r in waiting if r not in changed or changed[r].state in ACTIVE]
    except KeyboardInterrupt:
        log.warning("the jobs keep running; the same command follows them again, scancel ends them")
        raise


class _Submission:
    def __init__(
        self, points: Sequence[RunPoint], before: Mapping[JobRecords, JobState], home: Path
    ) -> None:
        self.points, self.before, self.folder = points, dict(before), home / SLURM
        self.name = re.sub(r"[^\w.-]+", "-", home.absolute().name)
        self.dry_run = points[0].request.config.launcher.dry_run
        self.submitted: dict[JobRecords, Submitted] = {}
        self.inputs = {point.records: _inputs_key(point.request) for point in points}
        self.tokenizing = {
            key: replace(
                point, swept={}, auxiliary=JobRecords(self.folder / f"data-{key}", TOKENIZE)
            )
            for key, point in {self.inputs[point.records]: point for point in points}.items()
            if _fetch_inputs(point.request)
        }
        taught = {
            (self.inputs[p.records], str(p.request.config.objective.teacher)): p for p in points
        }
        for point in taught.values():
            _fetch_teacher(point.request)
        self.before |= states_of_records(point.records for point in self.tokenizing.values())
        configs = (point.request.config for point in points)
        self.code = CodeSnapshot(self.folder, configs, rank_module=RANK_MODULE)

    def submit_all(self) -> None:
        """The tokenizing jobs come first, since the others depend on their ids."""
        if not self.dry_run:
            self.code.write()
        for point in self.tokenizing.values():
            if (state := self.before[point.records]).state in ACTIVE and state.slurm_id:
                self.submitted[point.records] = Submitted(state.slurm_id, state.cluster)
            else:
                self._submit([point], tokenizing_resources(point.request), after=None)
        for members, needs, after in self._arrays():
            self._submit(members, needs, after)

    def _arrays(self) -> Iterator[tuple[Sequence[RunPoint], Resources, JobRecords | None]]:
        """Groups of points with one task and equal resources, that wait for the same data."""
        groups: dict[tuple[str, str, JobRecords | None], list[RunPoint]] = defaultdict(list)
        of_point = {point.records: self._resources(point) for point in self.points}
        for point in self.points:
            tokenizing = self.tokenizing.get(self.inputs[point.records])
            after = tokenizing.records if tokenizing else None
            groups[point.records.task, repr(of_point[point.records]), after].append(point)
        for (_, _, after), group in groups.items():
            needs = of_point[group[0].records]
            size = needs.max_array or self._max_array(needs, len(group))
            for start in range(0, len(group), size):
                yield group[start : start + size], needs, after

    def _resources(self, point: RunPoint) -> Resources:
        """Without the nodes that have failed in the point's earlier jobs."""
        needs, records = resources(point.request), point.records
        if not records.excluded_nodes():
            return needs
        failed = exclusion.for_submission(records, needs.sbatch)
        if not self.dry_run:
            records.write(Exclusions(nodes=failed))
        for each in failed:
            log.info("%s leaves out %s: %s", records.folder, each.node, each.cause)
        return replace(needs, sbatch=exclusion.excluding(needs.sbatch, [n.node for n in failed]))

    def _max_array(self, needs: Resources, count: int) -> int:
        if self.dry_run or count == 1:
            return scontrol.DEFAULT_MAX_ARRAY
        clusters = str(needs.sbatch.get("clusters") or "").split(",")
        return min(map(scontrol.max_array_size, clusters))

    def _submit(
        self, members: Sequence[RunPoint], needs: Resources, after: JobRecords | None
    ) -> None:
        batch = BatchJob(
            name=self.name,
            task=members[0].records.task,
            folders=[point.records.folder for point in members],
            resources=needs,
            code=self.code.folder,
            logs=self.folder,
            after=self.submitted[after] if after else None,
        )
        if self.dry_run:
            print(batch.script())
            self.submitted |= {point.records: Submitted("JOB_ID", None) for point in members}
            return
        specs = {point.records: self._spec(point, after) for point in members}
        for records, spec in specs.items():
            records.open(spec)  # the job may start before sbatch has returned
        job, cluster = batch.submit()
        ids = dict(zip(specs, batch.job_ids(job), strict=True))
        try:
            (self.folder / f"{job}.sh").write_text(batch.script(), encoding="utf-8")
            for records, id in ids.items():
                output = os.path.relpath(self.folder / f"{id}.log", records.folder)
                known = {"slurm_id": id, "slurm_cluster": cluster, "log": output}
                records.write(specs[records].model_copy(update=known))
        except (OSError, RunError):  # a job whose id isn't recorded would be submitted twice
            on_cluster = [f"--clusters={cluster}"] if cluster else []
            subprocess.run(["scancel", *on_cluster, job], capture_output=True)
            raise
        for records, id in ids.items():
            self.submitted[records] = Submitted(id, cluster)
            what = "tokenizes the data" if records.task == TOKENIZE else records.folder
            log.info("job %s  %s", id, what)

    def _spec(self, point: RunPoint, after: JobRecords | None) -> JobSpec:
        frozen = point.request.replace(self.code.redirections(point.request.config))
        return replace(point, request=frozen).spec(
            self.before[point.records],
            code=os.path.relpath(self.code.folder, point.records.folder),
            after=after and os.path.relpath(after.folder, point.records.folder),
        )


def _inputs_key(request: Request) -> str:
    """Equal for requests that need the same downloads and tokens."""
    config, source = request.config, named_source(request.config)
    data = config.data.model_dump(exclude={"seq_len", "split", "skip", "seed", "weights", "phases"})
    inputs = (data, source and source.path, config.purpose.reads_data)
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:12]


def _fetch_inputs(request: Request) -> bool:
    """Download what the job will need. Returns whether its data has yet to be tokenized."""
    from runner.data.preprocessing.corpus import choose_tokenizer, is_prepared

    if request.config.launcher.dry_run and request.config.model.pretrained:
        return False  # not worth downloading its weights to find out
    data, tokenizer = request.config.data, fetch(request)
    if request.config.purpose.reads_data:
        return not is_prepared(data, tokenizer)
    if tokenizer is None and data.tokenizer != "char":  # which would read all of the data
        choose_tokenizer(data)
    return False


def _fetch_teacher(request: Request) -> None:
    """Download it, and compare its tokenizer with the student's."""
    from runner.data.preprocessing.corpus import choose_tokenizer

    config = request.config
    if has_teacher(config) and not config.launcher.dry_run:
        tokenizer = fetch(request)
        if tokenizer is None and config.data.tokenizer != "char":
            tokenizer = choose_tokenizer(config.data)
        fetch_teacher(config, tokenizer)


def _has_recorded_its_end(records: JobRecords) -> bool:
    return (result := records.read(JobResult)) is not None and result.state not in ACTIVE


def _changed_states(
    waiting: Sequence[JobRecords], before: dict[JobRecords, JobState]
) -> dict[JobRecords, JobState]:
    try:
        now = states_of_records(waiting)
    except SlurmUnreachableError as error:
        log.warning("%s", error)
        return {}
    return {r: s for r, s in now.items() if r not in before or before[r].state != s.state}


def _show_new_lines(output: Path, start: int) -> int:
    """Print the whole lines after the offset `start`, and return their size."""
    if not output.exists():
        return 0
    with output.open("rb") as file:
        file.seek(start)
        lines = b"".join(line for line in file if line.endswith(b"\n"))
    print(lines.decode(errors="replace"), end="", flush=True)
    return len(lines)
