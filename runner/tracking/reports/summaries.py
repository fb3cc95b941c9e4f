"""The runs in a folder: a summary of each, and how they differ. A single run is a sweep of one.

`collect_runs` combines each run's job records, `config.yaml` and latest metrics, any of which may
be missing or damaged.
"""

import json
import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from runner.config import keys
from runner.config.migrations import unrecorded_expressions
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.section import FILLED_IN, keys_with
from runner.config.sharing import EXPRESSIONS, PublicView, public_swept
from runner.config.timeline import LENGTHS, Progress, Timeline, has_known_length
from runner.tracking.metrics import Row
from runner.tracking.reports.curves import read_latest
from runner.tracking.run_folder import CONFIG
from runner.tracking.runs.points import folder_name, label
from runner.tracking.runs.records import JobRecords, JobSpec
from runner.tracking.runs.states import JobState, job_states, points_of
from runner.tracking.starts import GPU_HOURS, RANK_HOURS, Start, hours_of, read_starts, sizes_of

log = logging.getLogger(__name__)

# Where and how fast a point runs, and where it is shown, say nothing about what it learns.
INCIDENTAL = (
    "run_dir",
    "wandb.",
    "launcher.",
    "parallel.dp",  # which may change at each start
    "train.compile",
    "train.micro_batch_tokens",
    "data.chat_date",
    "from_machine",
    EXPRESSIONS,
)
MOST_UNSWEPT_COLUMNS = 4
LONGEST_CONFIG = 2**20


@dataclass(frozen=True, eq=False)
class RunSummary:
    folder: Path
    state: str
    config: Mapping[str, Any]  # by dotted key
    swept: Mapping[str, Any] = field(default_factory=dict)
    cause: str = ""
    restarts: int = 0
    slurm_id: str | None = None
    log: Path | None = None
    private: "RunSummary | None" = None  # in a copy for sharing: the original

    def for_sharing(self) -> "RunSummary":
        """A copy that shows only what may leave the run's folder."""
        public, swept = PublicView(self.config), public_swept(self.swept)
        config = dict(public.values)
        if swept != self.swept:  # an older Lockstep named such a point after its shell text
            config["wandb.name"] = label(self.swept)
        cause = public.message(self.cause)
        return replace(self, config=config, swept=swept, cause=cause, private=self)

    @property
    def actual(self) -> Mapping[str, Any]:
        """The config to compare points by, as one expression may stand for several values."""
        return (self.private or self).config

    @property
    def name(self) -> str:
        return str(self.config.get("wandb.name") or self.folder_name)

    @property
    def folder_name(self) -> str:
        name = self.folder.resolve().name
        if self.private is None:
            return name
        if self.swept != self.private.swept:
            return folder_name(self.private.swept)
        return PublicView(self.actual).folder_name(name)

    @cached_property
    def latest(self) -> Row:
        return read_latest(self.folder, self.validates_every)

    @cached_property
    def starts(self) -> list[Start]:
        return read_starts(self.folder)

    @property
    def sizes(self) -> list[int]:
        """Its numbers of ranks over time. A copy without `logs/` knows only the last."""
        last = self.latest.get("perf/ranks", math.nan)
        return sizes_of(self.starts) or ([int(last)] if math.isfinite(last) else [])

    @property
    def hours(self) -> dict[str, float]:
        """Its GPU-hours or rank-hours by their metric's name, if they are known."""
        logged = [{key: self.latest[key]} for key in (GPU_HOURS, RANK_HOURS) if key in self.latest]
        return hours_of(self.starts) or next(iter(logged), {})

    @property
    def step(self) -> int:
        return int(self.latest.get("step", 0))

    @property
    def validates_every(self) -> int:
        every = self.actual.get("eval.every")
        return every if isinstance(every, int) and every > 0 else 0

    @property
    def trains(self) -> bool:
        return bool(self.config.get("task", "train") == "train")

    @cached_property
    def last_step(self) -> int | None:
        """A length in epochs or tokens per parameter is known once the run has started."""
        return _last_step(self.actual) or _last_step(_saved_config(self.folder))

    def value(self, key: str) -> Any:
        """The value of a key or a config group, even one that the sweep gained later."""
        parent, _, name = key.rpartition(".")
        if isinstance(entries := self.config.get(parent), dict) and name in entries:
            return entries[name]  # such as `vars.width`, which is recorded as the text typed
        value = self.swept.get(key, self.config.get(key, self.config.get(f"{key}.name")))
        return self.config.get(key, value) if "${" in str(value) else value


class SweepSummary:
    def __init__(self, folder: Path, points: Sequence[RunSummary]) -> None:
        self.folder = folder
        self.swept = list(dict.fromkeys(key for point in points for key in point.swept))
        self.differing = [
            key
            for key in dict.fromkeys(key for point in points for key in point.config)
            if len({_text(point.actual[key]) for point in points if key in point.actual}) > 1
            and (key in self.swept or not key.startswith(INCIDENTAL))
        ]
        self.points = sorted(
            points, key=lambda p: [_sort_key(p.value(key)) for key in self.columns]
        )

    @property
    def name(self) -> str:
        name = self.folder.resolve().name
        for point in self.points:
            name = PublicView(point.actual).folder_name(name) if point.private else name
        return name

    def for_sharing(self) -> "SweepSummary":
        return SweepSummary(self.folder, [point.for_sharing() for point in self.points])

    @property
    def columns(self) -> list[str]:
        """The keys that tell points apart. A folder of runs made by hand has no swept ones."""
        return self.swept or sorted(
            self.differing[:MOST_UNSWEPT_COLUMNS], key=lambda k: k == "seed"
        )

    @property
    def shared(self) -> dict[str, Any]:
        """The keys on which all points agree."""
        configs = [point.config for point in self.points if point.config] or [{}]
        return {k: v for k, v in configs[0].items() if all(c.get(k, v) == v for c in configs)}

    @property
    def metric_keys(self) -> set[str]:
        return {key for point in self.points for key in point.latest}

    @cached_property
    def measure(self) -> str:
        """The metric that points are ranked by."""
        losses = {k for k in self.metric_keys if k.startswith("valid/") and k.endswith("/loss")}
        return "valid/loss" if "valid/loss" in losses else min(losses, default="train/loss")

    @cached_property
    def ranked(self) -> list[RunSummary]:
        return sorted(self.points, key=lambda p: _rank(p.latest.get(self.measure)))

    @cached_property
    def seed_groups(self) -> "list[SeedGroup]":
        """The points, grouped by everything but their seed, with the best group first."""
        others = [key for key in self.differing if key != "seed"]
        members: dict[str, list[RunSummary]] = {}
        for point in self.points:
            identity = [point.actual.get(key) for key in others] if point.config else point.folder
            members.setdefault(_text(identity), []).append(point)
        seed_groups = []
        for points in members.values():
            seeds = {_text((point.private or point).value("seed")) for point in points}
            repeats = len(seeds) < len(points)
            seed_groups += [SeedGroup([p]) for p in points] if repeats else [SeedGroup(points)]
        return sorted(seed_groups, key=lambda g: _rank((g.spread(self.measure) or [None])[0]))

    @cached_property
    def finished_groups(self) -> "list[SeedGroup]":
        """The `seed_groups` that have a final loss, the best first."""
        return [
            group
            for group in self.seed_groups
            if group.spread(self.measure) and group.counted[0].state == "finished"
        ]

    @cached_property
    def winner(self) -> "SeedGroup | None":
        """The finished setting with the lowest loss, if there are others to beat."""
        best = self.finished_groups[0] if self.finished_groups and self.seed_groups[1:] else None
        return best if best and math.isfinite(best.mean(self.measure)) else None


@dataclass(frozen=True)
class SeedGroup:
    """Points that differ only in `seed`."""

    points: list[RunSummary]

    @property
    def counted(self) -> list[RunSummary]:
        """The points in the mean: the finished ones or, if there are none, the started ones."""
        started = [point for point in self.points if point.latest]
        return [point for point in started if point.state == "finished"] or started

    def mean(self, key: str) -> float:
        return spread[0] if (spread := self.spread(key)) else math.nan

    def spread(self, key: str) -> tuple[float, float | None] | None:
        """The mean and the sample standard deviation, as far as there are values for them."""
        values = [p.latest[key] for p in self.counted if key in p.latest]
        if not values:
            return None
        if not all(map(math.isfinite, values)):
            return math.nan, None
        return statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None


def collect_runs(run_dir: Path) -> SweepSummary:
    states = job_states(points_of(run_dir))
    return SweepSummary(run_dir, [_summary(folder, job) for folder, job in states.items()])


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


def _summary(folder: Path, job: JobState) -> RunSummary:
    config = _with_choices(job.config, folder) if job.config else _saved_config(folder)
    if job.config and EXPRESSIONS not in job.config:
        spec = JobRecords.primary(folder).read(JobSpec)
        config[EXPRESSIONS] = unrecorded_expressions(spec.asked if spec else {})
    point = RunSummary(
        folder, job.state, config, job.swept, job.cause, job.restarts, job.slurm_id, job.log
    )
    # A local training is recorded at its end, so its record may still have an earlier length.
    if job.config and (job.is_outdated or point.step > (point.last_step or point.step)):
        point = replace(point, config=config | _saved_config(folder))
    # A folder may have been copied without its job's records.
    unrecorded = not job.config and job.state == "stopped"
    if unrecorded and point.step == point.last_step:
        return replace(point, state="finished", cause="")
    return point


def _with_choices(asked: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A job's config with what the run filled in. Until it has started, it lacks those keys."""
    left_open = [key for key in keys_with(FILLED_IN, Config) if asked.get(key) in (None, "auto")]
    left_open += {"parallel.dp"}.intersection(asked.get("from_machine", ()))
    saved = _saved_config(folder) if left_open else {}
    chosen = {key: saved[key] for key in left_open if key in saved}
    return {key: value for key, value in asked.items() if key not in left_open} | chosen


def _saved_config(run_dir: Path) -> dict[str, Any]:
    """A run's `config.yaml` by dotted key, or nothing if it can't be read."""
    try:
        with (run_dir / CONFIG).open("rb") as file:
            loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
            tree = yaml.load(file.read(LONGEST_CONFIG), loader)
        return keys.flatten(json.loads(json.dumps(tree, default=str)))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError):
        log.warning("%r can't be read, so that run shows without its keys", str(run_dir / CONFIG))
        return {}


def _last_step(values: Mapping[str, Any]) -> int | None:
    needed = (*LENGTHS, "train.global_batch", "train.rampup", "data.seq_len", "data.phases")
    try:
        config = keys.replace(Config(), {key: values[key] for key in needed if key in values})
        return Timeline(config).last_step(Progress()) if has_known_length(config) else None
    except (ValidationError, IndexError, ZeroDivisionError):  # a file that was edited
        return None


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _sort_key(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, _text(value))


def _rank(loss: float | None) -> tuple[int, float]:
    return (2, 0) if loss is None else (0, loss) if math.isfinite(loss) else (1, 0)
