"""Batch scripts: what a point asks of Slurm, and handing that to sbatch through submitit."""

import contextlib
import io
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError

from runner.config.launcher import LauncherConfig
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.config.task import task_named
from runner.errors import InputError

MAX_ARRAY = 1000  # Slurm's default MaxArraySize allows no more
SRUN = (
    "srun --kill-on-bad-exit=1 --wait=0 --export=ALL --input=none"
    " ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}"  # srun doesn't inherit this
)
KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


def spread(parallel: ParallelConfig, launcher: LauncherConfig) -> tuple[int, int]:
    """Nodes, and tasks on each: the fewest equal nodes, with tensor groups whole if they fit."""
    size = parallel.world_size
    room = launcher.tasks_per_node or launcher.gpus_per_node or size
    even = [tasks for tasks in range(1, min(room, size) + 1) if size % tasks == 0]
    tasks = max(even, key=lambda tasks: (tasks % parallel.tp == 0, tasks))
    return size // tasks, tasks


def resources(config: Config) -> dict[str, Any]:
    """A point's needs, as submitit's parameters. Equal needs can share an array."""
    launcher, on_cpus = config.launcher, task_named(config.task).cpu_only
    nodes, tasks = (1, 1) if on_cpus else spread(config.parallel, launcher)
    further = {option.replace("_", "-"): value for option, value in launcher.sbatch.items()}
    srun = {option.replace("_", "-"): value for option, value in launcher.srun.items()}
    needs: dict[str, Any] = {
        "nodes": nodes,
        "ntasks-per-node": tasks,
        "partition": launcher.partition,
        "account": launcher.account,
        "qos": launcher.qos,
        "constraint": launcher.constraint,
        "cpus-per-task": launcher.cpus_per_task,
        "mem": launcher.mem_gb and f"{round(launcher.mem_gb * 1024)}M",
        "time": launcher.time_min,
        "requeue": "no-requeue" not in further,
    }
    if on_cpus:
        further, srun = _without_gpus(further), _without_gpus(srun)
        needs["cpus-per-task"] = config.prepare.workers or launcher.prepare_cpus
        if launcher.prepare_partition:
            needs |= {"partition": launcher.prepare_partition, "constraint": None}
    elif launcher.gpus_per_node:
        needs["gpus-per-node"] = f"{launcher.gpu_type}:{tasks}" if launcher.gpu_type else tasks
    return {
        # submitit's own names for options don't cover all, so they go in as sbatch spells them.
        "additional_parameters": {
            k: v for k, v in (needs | further).items() if v is not None and v is not False
        },
        "setup": launcher.setup,
        "signal_delay_s": launcher.warning,
        "array_parallelism": launcher.max_parallel or MAX_ARRAY,
        "rank_command": [
            *(f"--{k}" if v is True else f"--{k}={v}" for k, v in srun.items() if v is not False),
            *(launcher.python_command or [sys.executable]),
        ],
    }


def _without_gpus(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if "gpu" not in k and k != "gres"}


@dataclass(frozen=True)
class Array:
    """Jobs of one task with equal needs. One alone is a plain job."""

    name: str
    task: str
    folders: Sequence[Path]
    needs: dict[str, Any]
    code: Path  # the frozen copy that the jobs run
    logs: Path
    after: str | None = None  # the job that has to succeed first

    def script(self) -> str:
        return self._executor(self.logs).script(self._command())

    def submit(self) -> list[str]:
        """The id of each folder's job. If sbatch refuses, the error has its words."""
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            job = self._executor(Path(scratch)).hand_over(self._command())
        (self.logs / f"{job}.sh").write_text(self.script(), encoding="utf-8")
        count = len(self.folders)
        return [f"{job}_{index}" for index in range(count)] if count > 1 else [job]

    def _command(self) -> str:
        """The batch process gets the task, the run's folder, and the srun command to supervise."""
        code = str(self.code.absolute())
        folders = "".join(f"  {shlex.quote(str(folder.absolute()))}\n" for folder in self.folders)
        supervisor = shlex.join([sys.executable, "-m", "runner.launch.slurm.supervisor", self.task])
        rank = shlex.join([*self.needs["rank_command"], "-u", code, self.task])
        return (
            f"folders=(\n{folders})\n"
            "folder=${folders[${SLURM_ARRAY_TASK_ID:-0}]}\n"
            "unset PYTHONSAFEPATH\n"
            f"cd {shlex.quote(code)}\n"
            f'exec {supervisor} "$folder" \\\n'
            f"  {SRUN} \\\n"
            f'  {rank} "$folder"'
        )

    def _executor(self, scratch: Path) -> "_Executor":
        count, options = len(self.folders), dict(self.needs["additional_parameters"])
        logs = str(self.logs.absolute()).replace("%", "%%")
        options["output"] = f"{logs}/{'%A_%a' if count > 1 else '%j'}.log"
        options.setdefault("job-name", self.name)
        if self.after:
            waits = [options.get("dependency"), f"afterok:{self.after}"]
            options["dependency"] = ",".join(str(wait) for wait in waits if wait)
            options["kill-on-invalid-dep"] = "yes"
        executor = _Executor(scratch)
        executor.parameters = {k: v for k, v in self.needs.items() if k != "rank_command"} | {
            "additional_parameters": options,
            "setup": ["set -e", *self.needs["setup"]],
            "map_count": count if count > 1 else None,
            "use_srun": False,
            "stderr_to_stdout": True,
            **dict.fromkeys(("job_name", "wckey")),
        }
        return executor


class _Executor(SlurmExecutor):
    """Submits a command rather than a pickle, as submitit's own runner would take the signals.

    All use of submitit's private names is here.
    """

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def script(self, command: str) -> str:
        return self._make_submission_file_text(command, "")

    def hand_over(self, command: str) -> str:
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # it would print a refusal too
                return str(self._submit_command(command).job_id)
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(str(error)) from error

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # Inside another job, its variables would describe the new one.
        inherited = [
            f"--unset={name}"
            for name in os.environ
            if "SLURM_JOB_ID" in os.environ
            and name.startswith(("SLURM_", "SRUN_"))
            and not name.startswith(KEPT_VARIABLES)
        ]
        return ["env", *inherited, "sbatch", str(submission_file_path)]
