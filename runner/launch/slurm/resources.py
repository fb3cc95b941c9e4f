"""The sbatch and srun options that follow from a point's config."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from runner.config.launcher import LauncherConfig
from runner.config.parallel import ParallelConfig
from runner.config.request import Request

Options = Mapping[str, str | int | bool | None]  # by long name; False switches an option off

# Options that size a GPU job, or choose its nodes. The tokenizing job doesn't inherit them.
GPU_OPTIONS = re.compile(r"gpu|gres|tres")
SIZE_OPTIONS = ("mem", "mem-per-cpu", "cpus-per-task", "mincpus", "qos", "exclusive")
NODE_OPTIONS = ("partition", "constraint", "nodelist", "reservation")
TOKENIZING_WARNING_S = 60  # it saves as it works, so it needs little notice


@dataclass(frozen=True)
class Resources:
    """What a job asks of Slurm. Points for which this is equal can share a job array."""

    sbatch: Options
    rank_command: list[str]  # srun's further options, and then the command that starts Python
    setup: list[str]
    warning_s: int
    max_parallel: int | None
    max_array: int | None


def nodes_and_tasks(parallel: ParallelConfig, launcher: LauncherConfig) -> tuple[int, int]:
    """The fewest equal nodes and the tasks on each, with no tp group split if they can hold one."""
    size = parallel.world_size
    room = launcher.tasks_per_node or launcher.gpus_per_node or size
    even = [tasks for tasks in range(1, min(room, size) + 1) if size % tasks == 0]
    tasks = max(even, key=lambda tasks: (tasks % parallel.tp == 0, tasks))
    return size // tasks, tasks


def resources(request: Request) -> Resources:
    """Those of the job that runs the request's own task."""
    if request.task.cpu_only:
        return tokenizing_resources(request)
    launcher = request.config.launcher
    nodes, tasks = nodes_and_tasks(request.config.parallel, launcher)
    options: Options = {"nodes": nodes, "ntasks-per-node": tasks}
    if launcher.gpus_per_node:
        gpus = f"{launcher.gpu_type}:{tasks}" if launcher.gpu_type else tasks
        options = {**options, "gpus-per-node": gpus}
    sbatch = {**options, **_configured(launcher)}
    return _resources(launcher, sbatch, _dashed(launcher.srun), launcher.warning)


def tokenizing_resources(request: Request) -> Resources:
    """One task on CPUs, in the account and the partition of the job that waits for it."""
    launcher, options = request.config.launcher, _configured(request.config.launcher)
    dropped = [*SIZE_OPTIONS, *(NODE_OPTIONS if launcher.prepare_partition else ())]
    if request.task.cpu_only:  # there is no GPU job, so what was typed is meant for this one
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


def long_options(options: Options) -> list[str]:
    """`options` as command-line arguments."""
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
        rank_command=[*long_options(srun), *(launcher.python_command or [sys.executable])],
        setup=launcher.setup,
        warning_s=warning_s,
        max_parallel=launcher.max_parallel,
        max_array=launcher.max_array,
    )


def _dashed(options: Options) -> Options:
    return {option.replace("_", "-"): value for option, value in options.items()}


def _without_gpus(options: Options) -> Options:
    return {option: value for option, value in options.items() if not GPU_OPTIONS.search(option)}
