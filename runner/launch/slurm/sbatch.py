"""Writing a batch script, and submitting it with sbatch."""

import logging
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from submitit.slurm.slurm import _make_sbatch_string

from runner.config.launcher import OWN_OPTIONS
from runner.errors import InputError
from runner.launch.slurm.resources import Options, Resources, long_options

log = logging.getLogger(__name__)

SRUN = (
    "srun --kill-on-bad-exit=1 --wait=0 --export=ALL --input=none"
    " ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}"  # srun doesn't inherit this
)
KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
# sbatch reads most options from SBATCH_<OPTION> too. These have other names there.
VARIABLE_NAMES = {"time": "TIMELIMIT", "array": "ARRAY_INX", "mem": "MEM_PER_NODE"}


class Submitted(NamedTuple):
    job: str
    cluster: str | None  # sbatch names it if it was given clusters to choose from


@dataclass(frozen=True)
class BatchJob:
    """One sbatch call: a plain job for one run folder, or a job array for several."""

    name: str
    task: str
    folders: Sequence[Path]
    resources: Resources
    code: Path  # the code snapshot that the job runs
    logs: Path
    after: Submitted | None = None  # the job that has to succeed first

    def script(self) -> str:
        count, logs = len(self.folders), str(self.logs.absolute()).replace("%", "%%")
        options = {k: v for k, v in self._options().items() if v is not None and v is not False}
        output = f"{logs}/{'%A_%a' if count > 1 else '%j'}.log"
        # submitit's executor would run a pickle and take over the signals, so only its script
        # writer is used.
        return _make_sbatch_string(
            self._command(),
            self.logs,
            job_name=None,  # type: ignore[arg-type]
            wckey=None,  # type: ignore[arg-type]
            setup=["set -e", *self.resources.setup],
            signal_delay_s=self.resources.warning_s,
            map_count=count if count > 1 else None,
            array_parallelism=self.resources.max_parallel or count,
            additional_parameters={"job-name": self.name, **options, "output": output},
            stderr_to_stdout=True,
            use_srun=False,
        )

    def submit(self) -> Submitted:
        """Run sbatch, and show its warnings. If it refuses, the error has its message."""
        with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
            (script := Path(scratch, "job.sh")).write_text(self.script(), encoding="utf-8")
            # SBATCH_ variables override a script's options, but not those of the command line.
            answer = subprocess.run(
                ["sbatch", "--parsable", *long_options(self._options()), script],
                env=_sbatch_environment(self._options()),
                capture_output=True,
                errors="replace",
            )
        if answer.returncode or not answer.stdout.strip():
            raise InputError(answer.stderr.strip() or f"sbatch exited with {answer.returncode}")
        for line in answer.stderr.splitlines():
            log.warning("%s", line)
        job, _, cluster = answer.stdout.split()[-1].partition(";")
        return Submitted(job, cluster or None)

    def job_ids(self, job: str) -> list[str]:
        """The id of each folder's job, given the id that sbatch returned."""
        count = len(self.folders)
        return [f"{job}_{index}" for index in range(count)] if count > 1 else [job]

    def _options(self) -> Options:
        options = dict(self.resources.sbatch)
        if self.after:
            waits = [options.get("dependency"), f"afterok:{self.after.job}"]
            options["dependency"] = ",".join(str(wait) for wait in waits if wait)
            options["kill-on-invalid-dep"] = "yes"
            if self.after.cluster:  # a job id means nothing on another cluster
                options["clusters"] = self.after.cluster
        return options

    def _command(self) -> str:
        """The supervisor gets the task, the run's folder, and the srun command to supervise."""
        code = str(self.code.absolute())
        folders = "".join(f"  {shlex.quote(str(folder.absolute()))}\n" for folder in self.folders)
        supervisor = shlex.join([sys.executable, "-m", "runner.launch.slurm.supervisor", self.task])
        rank = shlex.join([*self.resources.rank_command, "-u", code, self.task])
        return (
            f"folders=(\n{folders})\n"
            "folder=${folders[${SLURM_ARRAY_TASK_ID:-0}]}\n"
            "unset PYTHONSAFEPATH\n"
            f"cd {shlex.quote(code)}\n"
            f'exec {supervisor} "$folder" \\\n'
            f"  {SRUN} \\\n"
            f'  {rank} "$folder"'
        )


def warn_of_ignored_variables() -> None:
    """Name the SBATCH_ variables for options that the launcher always sets itself."""
    for option, instead in OWN_OPTIONS.items():
        if (name := _variable(option)) in os.environ:
            log.warning("%s is ignored; change %s instead", name, instead)


def _sbatch_environment(options: Options) -> dict[str, str]:
    switched_off = [option for option, value in options.items() if value is False]
    hidden = set(map(_variable, [*OWN_OPTIONS, *switched_off]))
    if "SLURM_JOB_ID" in os.environ:  # inside another job, its variables would describe the new one
        inherited = (name for name in os.environ if name.startswith(("SLURM_", "SRUN_")))
        hidden.update(name for name in inherited if not name.startswith(KEPT_VARIABLES))
    return {name: value for name, value in os.environ.items() if name not in hidden}


def _variable(option: str) -> str:
    return f"SBATCH_{VARIABLE_NAMES.get(option, option.upper().replace('-', '_'))}"
