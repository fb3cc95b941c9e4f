"""The `launcher.*` keys."""

import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from runner.config.section import (
    COMMAND,
    LITERAL,
    SHELL,
    Count,
    Index,
    Needs,
    Positive,
    Section,
    key,
)

# sbatch options that the launcher sets, and what to change instead.
OWN_OPTIONS = {
    "nodes": "launcher.nodes or launcher.tasks_per_node",
    "ntasks": "the layout",
    "ntasks-per-node": "launcher.tasks_per_node",
    "gpus-per-task": "launcher.gpus_per_node",
    "array": "launcher.max_parallel",
    "signal": "launcher.warning_s",
    "time": "launcher.time_min",
    "output": "run_dir",
    "error": "run_dir",
    "wait": "launcher.wait",
    "chdir": "the working folder",
}
OWN_PREPARE_OPTIONS = {option: key for option, key in OWN_OPTIONS.items() if option != "time"}
# The same for srun. The ranks must be laid out as the job is, and report through its stderr.
OWN_SRUN_OPTIONS = {
    **{key: OWN_OPTIONS[key] for key in ("nodes", "ntasks", "ntasks-per-node", "output", "error")},
    **dict.fromkeys(("nodelist", "relative", "exclude"), "launcher.sbatch"),
    **dict.fromkeys(("kill-on-bad-exit", "wait"), "launcher.stall_min"),
    "export": "launcher.setup",
}
LONGEST_WARNING_S = 65535  # that sbatch's --signal takes

ON_SLURM = Needs("launcher=slurm", lambda c: c.launcher.name == "slurm")


def _is_node_range(value: Any) -> Any:
    ends = value if isinstance(value, list | tuple) else [value, value]
    if len(ends) != 2 or any(type(end) is not int for end in ends) or not 1 <= ends[0] <= ends[1]:
        raise ValueError("it should be a number of nodes, or [MIN,MAX] with 1 <= MIN <= MAX")
    return value


class LauncherConfig(Section):
    name: Literal["local", "slurm"] = key("local", "Set by launcher=NAME: local or slurm")
    threads: Count | None = key(
        None,
        "PyTorch's threads in each rank. By default a rank's share of the cores, or its CPUs "
        "under Slurm",
    )
    skip_invalid: bool = key(False, "Drop a sweep's invalid points, and run the rest", COMMAND)
    dry_run: bool = key(
        False,
        "Print the batch scripts with their srun commands, or the local points, and start nothing. "
        "With model.pretrained the tokenizing job isn't shown",
        COMMAND,
    )
    wait: bool = key(
        False,
        "Follow the jobs to their end, and exit 1 unless all finish. Ctrl-C leaves them running",
        ON_SLURM,
        COMMAND,
    )
    partition: str | None = key(None, "sbatch's --partition", ON_SLURM)
    account: str | None = key(None, "sbatch's --account", ON_SLURM)
    qos: str | None = key(None, "sbatch's --qos", ON_SLURM)
    constraint: str | None = key(None, "sbatch's --constraint", ON_SLURM)
    nodes: Annotated[int | tuple[int, int], BeforeValidator(_is_node_range)] | None = key(
        None,
        "With parallel.dp=auto: a number of nodes, or [MIN,MAX] to start on as many as are free. "
        "By default the fewest that hold the layout",
        ON_SLURM,
    )
    tasks_per_node: Count | None = key(
        None,
        "The most ranks on a node. By default gpus_per_node, or else all on one node",
        ON_SLURM,
    )
    gpus_per_node: Index = key(
        0, "The most GPUs on a node. A job asks for one for each rank", ON_SLURM
    )
    gpu_type: str | None = key(
        None,
        "The kind of GPU, as Slurm names it",
        Needs("launcher.gpus_per_node", lambda c: c.launcher.gpus_per_node),
        ON_SLURM,
    )
    needs_gpus: bool = key(
        False,
        "Refuse to submit without asking for GPUs, and never fall back on CPUs. The presets for "
        "large models set it",
        ON_SLURM,
    )
    cpus_per_task: Count | None = key(None, "CPUs for each rank", ON_SLURM)
    mem_gb: Positive | None = key(None, "Memory on each node, in GiB", ON_SLURM)
    time_min: Count = key(
        60, "The time limit of one start. A longer run resumes after a requeue", ON_SLURM
    )
    setup: list[str] = key(
        [],
        "Shell lines that run first, in the working folder. One that fails fails the job",
        ON_SLURM,
        SHELL,
    )
    sbatch: dict[str, str | bool | int] = key(
        {}, "Further long options for sbatch, as in launcher.sbatch.exclusive=true", ON_SLURM, SHELL
    )
    srun: dict[str, str | bool | int] = key(
        {},
        "Further long options for srun, as in launcher.srun.cpu-bind=cores",
        LITERAL,
        ON_SLURM,
        SHELL,
    )
    python: str | list[str] | None = key(
        None,
        "The command that starts Python for a rank, as one string or a list of words. By default "
        "the Python that submits",
        LITERAL,
        ON_SLURM,
        SHELL,
    )
    max_parallel: Count | None = key(None, "How many jobs of each array run at once", ON_SLURM)
    max_array: Count | None = key(
        None,
        "The most points in one job array. By default as many as the cluster allows, up to 1,000",
        ON_SLURM,
    )
    prepare_partition: str | None = key(
        None,
        "The partition of the tokenizing job, by default launcher.partition. If it is set, that "
        "job doesn't inherit a constraint, a node list or a reservation",
        ON_SLURM,
    )
    prepare_cpus: Count = key(
        8, "CPUs for the tokenizing job, unless prepare.workers is set", ON_SLURM
    )
    prepare_sbatch: dict[str, str | bool | int] = key(
        {},
        "Long options for the sbatch of the tokenizing job alone, as in "
        "launcher.prepare_sbatch.mem=16G",
        ON_SLURM,
        SHELL,
    )
    warning_s: Count | None = key(
        None,
        "How long before the time limit a job is told to save; it must cover a step and a save. "
        "By default 300, or a quarter of the limit if that is less",
        ON_SLURM,
    )
    max_idle_requeues: Index = key(
        3, "Requeues in a row without a new checkpoint, after which the job fails", ON_SLURM
    )
    stall_min: Positive | None = key(
        60.0,
        "Minutes without a training step, after which the job counts as hung; null never",
        ON_SLURM,
    )
    startup_min: Positive | None = key(
        60.0,
        "Minutes from a start to its first step, after which the job counts as hung; null never",
        ON_SLURM,
    )

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the job asks Slurm for GPUs, in any of sbatch's ways."""
        named = (f"{option}={value}" for option, value in self.sbatch.items())
        return self.gpus_per_node > 0 or any(re.match(r"gpus|(gres|tres).*gpu", n) for n in named)

    @property
    def node_range(self) -> tuple[int, int] | None:
        return (self.nodes, self.nodes) if isinstance(self.nodes, int) else self.nodes

    @property
    def python_command(self) -> list[str]:
        """`python` as a list of words. No shell reads it, so nothing in it is expanded."""
        return shlex.split(self.python) if isinstance(self.python, str) else self.python or []

    @property
    def warning(self) -> int:
        """How many seconds before its time limit a job is told to save."""
        return self.warning_s or min(300, self.time_min * 60 // 4)

    def problems(self) -> Iterator[str]:
        """Settings that would give a wrong batch script."""
        if 0 < self.gpus_per_node < (self.tasks_per_node or 0):
            yield (
                f"launcher.tasks_per_node={self.tasks_per_node} is above launcher.gpus_per_node="
                f"{self.gpus_per_node}, and each task needs a GPU of its own; lower it"
            )
        if self.warning > LONGEST_WARNING_S:
            yield f"launcher.warning_s={self.warning} is above Slurm's limit of {LONGEST_WARNING_S}"
        elif self.warning >= self.time_min * 60:
            yield (
                f"launcher.warning_s={self.warning} leaves no time to work in launcher.time_min="
                f"{self.time_min}; lower it"
            )
        reserved = {
            "sbatch": OWN_OPTIONS,
            "prepare_sbatch": OWN_PREPARE_OPTIONS,
            "srun": OWN_SRUN_OPTIONS,
        }
        for name, own in reserved.items():
            for option in getattr(self, name):
                key = f"launcher.{name}"
                if not re.fullmatch(r"[a-z][a-z_-]+", option):
                    yield f"{key}: {option!r} should be a long option without its dashes"
                elif instead := own.get(option.replace("_", "-")):
                    yield f"{key}.{option} is set by the launcher; change {instead} instead"
        try:
            if self.python is not None and not self.python_command:
                yield "launcher.python is empty; give the command that starts Python on a node"
        except ValueError as error:
            yield f"launcher.python={self.python} can't be split into words: {error}"
        options = {f"sbatch.{option}": value for option, value in self.sbatch.items()}
        options |= {f"prepare_sbatch.{k}": value for k, value in self.prepare_sbatch.items()}
        for key, value in (dict(self) | options).items():
            if isinstance(value, str) and key != "python":
                yield from directive_problems(f"launcher.{key}", value)


def directive_problems(key: str, text: str) -> Iterator[str]:
    """An #SBATCH line can't hold a line break or a backslash, however it is quoted."""
    if re.search(r"[\x00-\x1f\\]", text):
        yield f"{key}={text!r}: Slurm can't take a backslash or a control character; leave it out"
