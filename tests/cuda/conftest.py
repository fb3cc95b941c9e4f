import os
import shutil

import pytest

from tests.cuda import emulator
from tests.cuda.machine import GpuMachine, real_gpus


@pytest.fixture(scope="session")
def machine():
    """This machine's GPUs or, if it has none, eight emulated ones."""
    gpus = real_gpus()
    obstacle = emulator.obstacle() or (not shutil.which("g++") and "the CUDA emulator needs g++")
    if not gpus and obstacle:
        (pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_ALL") == "1" else pytest.skip)(obstacle)
    machine = GpuMachine(gpus)
    yield machine
    machine.close()
