"""The `launcher.*` keys."""

from typing import Literal

from runner.config.section import Count, Section


class LauncherConfig(Section):
    name: Literal["local", "slurm"] = "local"
    threads: Count | None = None
