"""The private cluster of `slurm/cluster.sh`, for the length of a block."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "slurm" / "cluster.sh"


class ClusterError(Exception):
    """It didn't start."""


@contextlib.contextmanager
def private_cluster(**site: str) -> Iterator[dict[str, str]]:
    """Yields the variables that point Slurm's commands at it. `site` has the script's settings."""
    with tempfile.TemporaryDirectory() as home:
        start = [str(SCRIPT), "start", home]
        started = subprocess.run(start, env=os.environ | site, capture_output=True, text=True)
        if started.returncode:
            raise ClusterError(started.stderr.strip())
        try:
            yield dict(shlex.split(line)[1].split("=", 1) for line in started.stdout.splitlines())
        finally:
            subprocess.run([SCRIPT, "stop", home], check=True)
