"""The `launcher.*` keys."""

import re
import shlex
from collections.abc import Iterator
from typing import Literal

from runner.config.section import Count, Index, Positive, Section

# sbatch options that the launcher sets, and what to change instead.
OWN_OPTIONS = {
    "nodes": "launcher.tasks_per_node",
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
# The same for srun. The ranks must be laid out as the job is, and report through its stderr.
OWN_SRUN_OPTIONS = {
    **{key: OWN_OPTIONS[key] for key in ("nodes", "ntasks", "ntasks-per-node", "output", "error")},
    **dict.fromkeys(("nodelist", "relative", "exclude"), "launcher.sbatch"),
    **dict.fromkeys(("kill-on-bad-exit", "wait"), "launcher.stall_min"),
    "export": "launcher.setup",
}


class LauncherConfig(Section):
    name: Literal["local", "slurm"] = "local"
    threads: Count | None = None
    skip_invalid: bool = False
    dry_run: bool = False
    # The rest belongs to Slurm.
    wait: bool = False
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    tasks_per_node: Count | None = None
    gpus_per_node: Index = 0
    gpu_type: str | None = None
    needs_gpus: bool = False
    cpus_per_task: Count | None = None
    mem_gb: Positive | None = None
    time_min: Count = 60
    setup: list[str] = []
    sbatch: dict[str, str | bool | int] = {}
    srun: dict[str, str | bool | int] = {}
    python: str | list[str] | None = None
    max_parallel: Count | None = None
    prepare_partition: str | None = None
    prepare_cpus: Count = 8
    warning_s: Count | None = None
    max_idle_requeues: Index = 3
    stall_min: Positive | None = 60
    startup_min: Positive | None = 60

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the job asks Slurm for GPUs, in any of sbatch's ways."""
        named = (f"{option}={value}" for option, value in self.sbatch.items())
        return self.gpus_per_node > 0 or any(re.match(r"gpus|(gres|tres).*gpu", n) for n in named)

    @property
    def python_command(self) -> list[str]:
        """`python` as a list of words. No shell reads it, so nothing in it is expanded."""
        return shlex.split(self.python) if isinstance(self.python, str) else self.python or []

    @property
    def warning(self) -> int:
        """How many seconds before its time limit a job is told to save."""
        return self.warning_s or min(300, self.time_min * 60 // 4)

    def problems(self) -> Iterator[str]:
        """What would make a batch script wrong."""
        if 0 < self.gpus_per_node < (self.tasks_per_node or 0):
            yield (
                f"launcher.tasks_per_node={self.tasks_per_node} is above launcher.gpus_per_node="
                f"{self.gpus_per_node}, and each task needs a GPU of its own; lower it"
            )
        if self.warning >= min(self.time_min * 60, 2**16):
            yield (
                f"launcher.warning_s={self.warning} leaves no time to work in launcher.time_min="
                f"{self.time_min}; lower it"
            )
        for program, own in (("sbatch", OWN_OPTIONS), ("srun", OWN_SRUN_OPTIONS)):
            for option in getattr(self, program):
                key = f"launcher.{program}"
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
        for key, value in (dict(self) | options).items():
            if isinstance(value, str) and key != "python":
                yield from directive_problems(f"launcher.{key}", value)


def directive_problems(key: str, text: str) -> Iterator[str]:
    """No quoting gets a line break or a backslash through an #SBATCH line as it is."""
    if re.search(r"[\x00-\x1f\\]", text):
        yield f"{key}={text!r}: Slurm can't take a backslash or a control character; leave it out"
