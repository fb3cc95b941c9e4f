"""The fixtures of several folders. Those that need `transformers` import it when used."""

import contextlib
import gc
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys

import pytest

from runner.errors import InputError
from runner.launch import local
from runner.tokenizers.repository import open_repository
from runner.tracking.logs import set_up_console
from runner.weights.sources.pretrained import weight_files

pytest.register_assert_rewrite("tests.support")

from tests.support import ROOT, fast_tier, installing  # noqa: E402


def pytest_configure(config):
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
    preload += ["runner.job.fallback_check", "runner.weights.fallback"]
    multiprocessing.set_forkserver_preload([*local.PRELOAD, *preload])
    if config.option.markexpr != "fast":
        multiprocessing.forkserver.ensure_running()


def pytest_collection_finish():
    gc.freeze()  # walking PyTorch's and transformers' objects would cost each command 0.3 s


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with fast_tier.enforced() if item.get_closest_marker("fast") else contextlib.nullcontext():
        return (yield)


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


@pytest.fixture
def cache(private_cache, tmp_path_factory, monkeypatch):
    """An empty cache, so that a test can't pass on another's tokens."""
    monkeypatch.setenv("LOCKSTEP_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def console(capfd):
    """A function that returns what was logged since its last call."""
    set_up_console(prints=True)
    return lambda: "".join(capfd.readouterr())


@pytest.fixture
def from_hub():
    """Fetches a model, or skips the test where the hub can't be reached."""

    def fetch(name):
        try:
            weight_files(open_repository(name))
        except InputError as error:
            (pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_ALL") == "1" else pytest.skip)(
                str(error)
            )
        return name

    return fetch


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    from tests.support.hub import save_commits

    return save_commits(tmp_path_factory)


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    """A stand-in for the hub, which serves two commits of one model."""
    from tests.support.hub import serving

    with serving(commits, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A random Llama of 64 positions with a template in Gemma's style."""
    from tests.support import chats, theirs

    folder = theirs.save_random("llama", tmp_path_factory.mktemp("chat_model"))
    return chats.save_tokenizer(folder, "gemma")


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """For each of the oracle's cases, a folder with `torch`, `torch_dist` and `logits.npy`."""
    folder = tmp_path_factory.mktemp("megatron")
    command = [sys.executable, "-W", "ignore", "-m", "tests.support.megatron_oracle", folder]
    env = os.environ | {"TORCH_COMPILE_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=ROOT, env=env, check=True)
    return folder
