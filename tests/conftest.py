import gc
import multiprocessing.forkserver
import os
import signal

import pytest

from runner.launch import local
from tests import installing


def pytest_configure():
    # Only the tests in tests/cuda use GPUs, in a process of their own.
    os.environ.setdefault("LOCKSTEP_REAL_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # A background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    for setting in ("STATS", "META", "MACHINE_INFO"):
        os.environ[f"WANDB_X_DISABLE_{setting}"] = "true"
    # Every multi-rank test forks its ranks from this one warm process.
    preload = ["pytest", "tests.support", "runner.job.train", "torch.distributed.fsdp"]
    multiprocessing.set_forkserver_preload([*local.PRELOAD, *preload])
    multiprocessing.forkserver.ensure_running()


def pytest_collection_finish():
    gc.freeze()  # walking PyTorch's and transformers' objects would cost each command 0.3 s


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LOCKSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return installing.build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="session")
def installed_wheel(wheel, tmp_path_factory):
    """The Python of a clean environment with the wheel installed."""
    return installing.clean_environment(tmp_path_factory.mktemp("wheel"), wheel)
