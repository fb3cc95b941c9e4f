import multiprocessing.forkserver
import os

import pytest

from runner.launch import local


def pytest_configure():
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    for setting in ("STATS", "META", "MACHINE_INFO"):
        os.environ[f"WANDB_X_DISABLE_{setting}"] = "true"
    # Every multi-rank test forks its ranks from this one warm process.
    preload = ["pytest", "tests.support", "runner.tasks.train_ranks", "torch.distributed.fsdp"]
    multiprocessing.set_forkserver_preload([*local.PRELOAD, *preload])
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LOCKSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
