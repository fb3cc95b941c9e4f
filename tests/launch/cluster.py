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
def private_cluster():
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        started = subprocess.run([SCRIPT, "start", home], capture_output=True, text=True)
        if "apt-get install" in started.stderr and os.environ.get("LOCKSTEP_REQUIRE_ALL") != "1":
            pytest.skip(started.stderr.strip())
        assert started.returncode == 0, started.stderr
        try:
            for line in started.stdout.splitlines():
                patch.setenv(*shlex.split(line)[1].split("=", 1))
            yield
        finally:
            subprocess.run([SCRIPT, "stop", home], check=True)
