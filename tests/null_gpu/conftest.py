import os
import shutil
from pathlib import Path

import pytest

from tests.null_gpu.machine import PYTHONS_VARIABLE, NullGpu, cuda_pythons


def environment_name(python):
    return Path(python).parents[1].name if python else "none"


@pytest.fixture(scope="session", params=cuda_pythons() or [None], ids=environment_name)
def cuda_python(request):
    if request.param is None or not shutil.which("gcc"):
        obstacle = (
            f"the null GPU needs gcc, and a CUDA build of PyTorch here or in {PYTHONS_VARIABLE}"
        )
        (pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_ALL") == "1" else pytest.skip)(obstacle)
    return request.param


@pytest.fixture
def null_gpu(cuda_python, tmp_path):
    return NullGpu(cuda_python, tmp_path)
