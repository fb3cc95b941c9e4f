import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """For each of the oracle's cases, a folder with `torch`, `torch_dist` and `logits.npy`."""
    folder = tmp_path_factory.getbasetemp() / "written_by_megatron"
    if not folder.exists():  # tests/cuda has its own instance of this fixture
        unfinished = tmp_path_factory.mktemp("megatron")
        command = [sys.executable, "-W", "ignore", "-m", "tests.megatron_lm.oracle", unfinished]
        env = os.environ | {"TORCH_COMPILE_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(command, cwd=ROOT, env=env, check=True)
        unfinished.rename(folder)
    return folder
