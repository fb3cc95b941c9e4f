"""The `launcher.*` keys."""

import re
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
    cpus_per_task: Count | None = None
    mem_gb: Positive | None = None
    time_min: Count = 60
    setup: list[str] = []
    sbatch: dict[str, str | bool | int] = {}
    max_parallel: Count | None = None
    prepare_partition: str | None = None
    prepare_cpus: Count = 8
    warning_s: Count | None = None
    max_idle_requeues: Index = 3
    stall_min: Positive | None = 60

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
        for option in self.sbatch:
            if not re.fullmatch(r"[a-z][a-z_-]+", option):
                yield f"launcher.sbatch: {option!r} should be a long option without its dashes"
            elif instead := OWN_OPTIONS.get(option.replace("_", "-")):
                yield f"launcher.sbatch.{option} is set by the launcher; change {instead} instead"
        options = {f"sbatch.{option}": value for option, value in self.sbatch.items()}
        for key, value in (dict(self) | options).items():
            if isinstance(value, str):
                yield from directive_problems(f"launcher.{key}", value)


def directive_problems(key: str, text: str) -> Iterator[str]:
    """No quoting gets a line break or a backslash through an #SBATCH line as it is."""
    if re.search(r"[\x00-\x1f\\]", text):
        yield f"{key}={text!r}: Slurm can't take a backslash or a control character; leave it out"
