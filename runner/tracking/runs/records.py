"""The two records of a job in its run's folder: what it was to run, and how it ended.

They are two files because they have two writers, the command that submits and the job itself. A
third lists the nodes that have failed, if any have, and outlasts a new submission.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from runner.checkpoint.finding import checkpoints_of, peek, saved_steps
from runner.config import keys
from runner.config.migrations import upgraded
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.config.timeline import LENGTHS, Progress, Timeline, has_known_length
from runner.errors import CommandError, InputError, RunError, SignalledError
from runner.files import write_atomically
from runner.tracking.metrics import METRICS

FORMAT_VERSION = 1
JOBS = "jobs"
TRAINING = "train"  # the task whose records describe the run itself
TOKENIZE = "tokenize"  # in place of a task's name, for the job that fills the token cache

State = Literal["queued", "running", "finished", "failed", "cancelled", "stopped"]


class RecordNotWrittenError(RunError, OSError):
    """A job's record can't be written, as on a full disk."""


class JsonRecord(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)

    FILE: ClassVar[str]  # its part of the file's name

    format: int = FORMAT_VERSION


class JobSpec(JsonRecord):
    """What a job was asked to run."""

    FILE = "order"

    config: dict[str, Any]  # by dotted key, as it is to run
    purpose: Purpose = Purpose.TRAIN
    typed: list[str] = []
    in_presets: list[str] = []
    inherited: list[str] = []
    asked: dict[str, Any] = {}  # as it was composed, before inheritance and launch defaults
    swept: dict[str, Any] = {}
    cwd: str = "."
    restarts: int = 0  # before this submission or launch
    process: tuple[str, int] | None = None  # the host and the id of a local launcher
    slurm_id: str | None = None
    slurm_cluster: str | None = None  # as sbatch named it
    # These are relative to the run's folder, which may be moved.
    log: str | None = None
    code: str | None = None
    after: str | None = None  # the folder of the job that tokenizes its data

    @property
    def request(self) -> Request:
        config = keys.replace(Config(), upgraded(self.config))
        return Request(
            config.for_task(config.task, self.purpose),
            typed=frozenset(self.typed),
            in_presets=frozenset(self.in_presets),
            inherited=frozenset(self.inherited),
        )

    @property
    def cluster(self) -> str | None:
        """The Slurm cluster that has the job, or None for the default one."""
        return self.slurm_cluster or self.config.get("launcher.sbatch", {}).get("clusters") or None


class JobResult(JsonRecord):
    """How a job ended, or that it is running."""

    FILE = "outcome"

    state: State
    cause: str = ""
    loss: float | None = None
    restarts: int = 0  # by Slurm, since this submission
    idle_restarts: int = 0  # in a row, from the same checkpoint
    first_step: int = 0  # where the latest start began; for tokenizing, in bytes
    metrics_size: int = 0  # if the file has another size, a later launch left no record
    is_success: bool = False  # the task returned, though perhaps at `train.stop_at`

    @classmethod
    def of_result(cls, task: str, config: Config, loss: float | None) -> "JobResult":
        if task == TRAINING and config.train.stop_at and _has_steps_left(config):
            return cls(state="stopped", cause="at train.stop_at", loss=loss, is_success=True)
        return cls(state="finished", loss=loss, is_success=True)

    @classmethod
    def of_error(cls, error: BaseException, where: str = "") -> "JobResult":
        if isinstance(error, KeyboardInterrupt | SignalledError):
            return cls(state="stopped", cause=str(error) or "stopped at once")
        text = str(error) if isinstance(error, CommandError) else f"{type(error).__name__}: {error}"
        # A traceback follows after an empty line.
        return cls(state="failed", cause=where + " ".join(text.partition("\n\n")[0].split())[:500])


class ExcludedNode(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    node: str  # as Slurm names it
    cause: str
    time: float  # of its failure, in seconds since the epoch


class Exclusions(JsonRecord):
    """The nodes that the job's later starts leave out, oldest first."""

    FILE = "excluded"

    nodes: list[ExcludedNode] = []


def _has_steps_left(config: Config) -> bool:
    if not (steps := saved_steps(checkpoints_of(config.run_dir))):
        return True
    if not has_known_length(config):  # the job converted it
        saved = peek("run_dir", config.run_dir).manifest.config
        config = keys.replace(config, {key: saved.get(key) for key in LENGTHS})
    return max(steps) < Timeline(config).last_step(Progress())


R = TypeVar("R", bound=JsonRecord)


@dataclass(frozen=True)
class JobRecords:
    """The records of one task in a folder. Evaluating a run doesn't touch those of its training."""

    folder: Path
    task: str

    @classmethod
    def primary(cls, folder: Path) -> "JobRecords":
        """The records of training, or else those of the task that was launched last."""
        specs = sorted((folder / JOBS).glob("*.order.json"), key=lambda path: path.stat().st_mtime)
        tasks = [path.name.partition(".")[0] for path in specs]
        return cls(folder, TRAINING if TRAINING in tasks or not tasks else tasks[-1])

    @property
    def is_training(self) -> bool:
        return self.task == TRAINING

    @property
    def is_tokenizing(self) -> bool:
        spec = self.read(JobSpec)
        return self.task == TOKENIZE or (spec is not None and spec.purpose is Purpose.TOKENIZE)

    def read(self, kind: type[R]) -> R | None:
        path = self._path(kind)
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer Lockstep; upgrade to read it")
            return kind.model_validate(content)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"{path} can't be read: {error.strerror}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged; remove it, which loses no training") from error

    def write(self, record: JsonRecord) -> None:
        if isinstance(record, JobResult):
            record = record.model_copy(update={"metrics_size": self.metrics_size()})
        path = self._path(type(record))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, record.model_dump_json(indent=1) + "\n")
        except OSError as error:
            raise RecordNotWrittenError(f"writing {path} failed: {error.strerror}") from error

    def open(self, spec: JobSpec) -> None:
        """Record a new submission or launch, and remove the result of the previous one."""
        self._path(JobResult).unlink(missing_ok=True)
        self.write(spec)

    def excluded_nodes(self) -> list[ExcludedNode]:
        return (self.read(Exclusions) or Exclusions()).nodes

    def metrics_size(self) -> int:
        path = self.folder / METRICS
        return path.stat().st_size if self.is_training and path.exists() else 0

    def _path(self, kind: type[JsonRecord]) -> Path:
        return self.folder / JOBS / f"{self.task}.{kind.FILE}.json"
