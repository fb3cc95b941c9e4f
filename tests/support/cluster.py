"""The private cluster of `slurm/cluster.sh`, for the length of a block."""

import contextlib
import os
import shlex
import subprocess
import tempfile

import pytest

from tests.support import ROOT

SCRIPT = ROOT / "slurm" / "cluster.sh"


@contextlib.contextmanager
def private_cluster(**site):
    """Yields the variables that point Slurm's commands at it. `site` has the script's settings."""
    with tempfile.TemporaryDirectory() as home:
        start = [SCRIPT, "start", home]
        started = subprocess.run(start, env=os.environ | site, capture_output=True, text=True)
        if "apt-get install" in started.stderr and os.environ.get("LOCKSTEP_REQUIRE_ALL") != "1":
            pytest.skip(started.stderr.strip())
        assert started.returncode == 0, started.stderr
        try:
            yield dict(shlex.split(line)[1].split("=", 1) for line in started.stdout.splitlines())
        finally:
            subprocess.run([SCRIPT, "stop", home], check=True)
