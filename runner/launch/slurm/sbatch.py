"""From a request to an sbatch call: `resources` works out the options, and `BatchJob` submits.

For two ranks on one node, the script comes down to:

    #SBATCH --nodes=1 --ntasks-per-node=2 --signal=USR2@300 --requeue
    exec python -m runner.launch.slurm.supervisor train RUN srun python SNAPSHOT train RUN
"""

import contextlib
import logging
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from submitit.slurm.slurm import _make_sbatch_string

from runner.config.launcher import OWN_OPTIONS, LauncherConfig
from runner.config.request import Request
from runner.config.task import Purpose
from runner.errors import InputError
from runner.launch.slurm.sizes import ElasticSize, nodes_and_tasks
from runner.tracking.runs.states import TIMEOUT_S

log = logging.getLogger(__name__)

Options = Mapping[str, str | int | bool | None]  # by long name; False switches an option off
# Options that size a GPU job, or choose its nodes. The tokenizing job doesn't inherit them.
GPU_OPTIONS = re.compile(r"gpu|gres|tres")
SIZE_OPTIONS = ("mem", "mem-per-cpu", "cpus-per-task", "mincpus", "qos", "exclusive")
NODE_OPTIONS = ("partition", "constraint", "nodelist", "reservation")
TOKENIZING_WARNING_S = 60  # it saves as it works, so it needs little notice
SRUN = (
    "srun --kill-on-bad-exit=1 --wait=0 --export=ALL --input=none"
    " ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}"  # srun doesn't inherit this
)
KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
# sbatch reads most options from SBATCH_<OPTION> too. These have other names there.
VARIABLE_NAMES = {"time": "TIMELIMIT", "array": "ARRAY_INX", "mem": "MEM_PER_NODE"}


@dataclass(frozen=True)
class Resources:
    """What a job asks of Slurm. Points for which this is equal can share a job array."""

    sbatch: Options
    rank_command: list[str]  # srun's further options, and then the command that starts Python
    setup: list[str]
    warning_s: int
    max_parallel: int | None
    max_array: int | None


def resources(request: Request) -> Resources:
    """Those of the job that runs the request's own task."""
    if request.config.purpose is Purpose.TOKENIZE:
        return tokenizing_resources(request)
    launcher, size = request.config.launcher, dict[str, str | int]()
    if request.config.has_auto_dp:
        elastic = ElasticSize.of(request.config)
        tasks, cpus = elastic.tasks, int(_configured(launcher)["cpus-per-task"] or 1)
        # With --ntasks-per-node, a requeued job would wait for as many nodes as it had before.
        size |= {"nodes": f"{elastic.fewest}-{elastic.most}", "mincpus": tasks * cpus}
    else:
        nodes, tasks = nodes_and_tasks(request.config.parallel, launcher)
        size |= {"nodes": nodes, "ntasks-per-node": tasks}
    gpus = f"{launcher.gpu_type}:{tasks}" if launcher.gpu_type else tasks
    on_gpus = {"gpus-per-node": gpus} if launcher.gpus_per_node else {}
    sbatch = {**size, **on_gpus, **_configured(launcher)}
    return _resources(launcher, sbatch, _dashed(launcher.srun), launcher.warning)


def tokenizing_resources(request: Request) -> Resources:
    """One task on CPUs, in the account and the partition of the job that waits for it."""
    launcher, options = request.config.launcher, _configured(request.config.launcher)
    dropped = [*SIZE_OPTIONS, *(NODE_OPTIONS if launcher.prepare_partition else ())]
    if request.config.purpose is Purpose.TOKENIZE:  # what was typed is for this job, the only one
        keys = (key.removeprefix("launcher.").removeprefix("sbatch.") for key in request.typed)
        typed = {key.removesuffix("_gb").replace("_", "-") for key in keys}
        dropped = [option for option in dropped if option not in typed or option == "partition"]
    # Switching an option off also hides its SBATCH_ variable from sbatch.
    dropped += ["gres", "gpus", "gpus-per-node", "gpus-per-task", "mem-per-gpu", "cpus-per-gpu"]
    sbatch = {**_without_gpus(options), **dict.fromkeys(dropped, False)}
    cpus = request.config.prepare.workers or launcher.prepare_cpus
    sbatch |= {"nodes": 1, "ntasks-per-node": 1, "cpus-per-task": cpus}
    if launcher.prepare_partition:
        sbatch["partition"] = launcher.prepare_partition
    sbatch |= _dashed(launcher.prepare_sbatch)
    srun = {k: v for k, v in _without_gpus(_dashed(launcher.srun)).items() if k not in SIZE_OPTIONS}
    return _resources(launcher, sbatch, srun, min(launcher.warning, TOKENIZING_WARNING_S))


def could_start(options: Options) -> bool:
    """Whether Slurm says that a job with these options would start, however late."""
    waiting = ("dependency", "begin", "deadline", "hold")  # which had their effect, or will have
    options = {**options, **dict.fromkeys(waiting, False)}
    command = ["sbatch", "--test-only", *_long_options(options), "--wrap=true"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        env = _sbatch_environment(options)
        return not subprocess.run(
            command, env=env, capture_output=True, timeout=TIMEOUT_S
        ).returncode
    return False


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
                ["sbatch", "--parsable", *_long_options(self._options()), script],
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


def _long_options(options: Options) -> list[str]:
    given = {k: v for k, v in options.items() if v is not None and v is not False}
    return [f"--{k}" if v is True else f"--{k}={v}" for k, v in given.items()]


def _configured(launcher: LauncherConfig) -> Options:
    return {
        "partition": launcher.partition,
        "account": launcher.account,
        "qos": launcher.qos,
        "constraint": launcher.constraint,
        "cpus-per-task": launcher.cpus_per_task,
        "mem": f"{round(launcher.mem_gb * 1024)}M" if launcher.mem_gb else None,
        "time": launcher.time_min,
        **_dashed(launcher.sbatch),
    }


def _resources(
    launcher: LauncherConfig, sbatch: Options, srun: Options, warning_s: int
) -> Resources:
    return Resources(
        sbatch={"requeue": not sbatch.get("no-requeue"), **sbatch},
        rank_command=[*_long_options(srun), *(launcher.python_command or [sys.executable])],
        setup=launcher.setup,
        warning_s=warning_s,
        max_parallel=launcher.max_parallel,
        max_array=launcher.max_array,
    )


def _dashed(options: Options) -> Options:
    return {option.replace("_", "-"): value for option, value in options.items()}


def _without_gpus(options: Options) -> Options:
    return {option: value for option, value in options.items() if not GPU_OPTIONS.search(option)}


def _sbatch_environment(options: Options) -> dict[str, str]:
    switched_off = [option for option, value in options.items() if value is False]
    hidden = set(map(_variable, [*OWN_OPTIONS, *switched_off]))
    if "SLURM_JOB_ID" in os.environ:  # inside another job, its variables would describe the new one
        inherited = (name for name in os.environ if name.startswith(("SLURM_", "SRUN_")))
        hidden.update(name for name in inherited if not name.startswith(KEPT_VARIABLES))
    return {name: value for name, value in os.environ.items() if name not in hidden}


def _variable(option: str) -> str:
    return f"SBATCH_{VARIABLE_NAMES.get(option, option.upper().replace('-', '_'))}"
