"""Ranks that can't train together say so before they start, and name the ranks and hosts."""

import os
import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from benchmarks.runs import torchrun
from runner.errors import InfrastructureError, InputError
from runner.launch import network
from runner.launch.liveness import ConnectDeadline
from runner.launch.rank_info import RankInfo
from runner.launch.rendezvous import agree, name_ranks
from tests.support import tiny, tiny_config
from tests.support.launching import environment, finish

CPU, HOST = torch.device("cpu"), socket.gethostname()
SUBMITTED = ("launcher.name=slurm", "launcher.gpus_per_node=2", "device=auto")


def rendezvous(ranks, size=None, patience=60):
    """Each rank is a config and a device. Returns what each of them concludes or raises."""
    store = dist.HashStore()

    def conclude(rank):
        rank_info = RankInfo(rank, size or len(ranks), store_file="unused")
        try:
            return agree(store, rank_info, *ranks[rank], timedelta(seconds=patience))
        except (InputError, InfrastructureError) as error:
            return error

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(conclude, range(len(ranks))))


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda d: SimpleNamespace(uuid=d.index)
    )
    return lambda index: torch.device("cuda", index)


@pytest.mark.fast
@pytest.mark.parametrize(("indices", "backend"), [([0, 1, 2], "nccl"), ([0, 1, 0], "gloo")])
def test_nccl_needs_a_gpu_for_each_rank(gpu, indices, backend):
    config = tiny_config("device=auto")
    assert {found.backend for found in rendezvous([(config, gpu(i)) for i in indices])} == {backend}


@pytest.mark.fast
def test_a_rank_without_a_gpu_is_named(gpu):
    config = tiny_config("device=auto")
    for error in rendezvous([(config, gpu(0)), (config, CPU), (config, gpu(1))]):
        assert isinstance(error, InfrastructureError)
        assert f"no GPU for rank 1 on {HOST}" in str(error)


@pytest.mark.fast
def test_a_submitted_job_that_lost_a_gpu_does_not_share_the_rest(gpu):
    for error in rendezvous([(tiny_config(*SUBMITTED), gpu(0))] * 2):
        assert isinstance(error, InfrastructureError) and f"ranks 0-1 on {HOST}" in str(error)


@pytest.mark.fast
def test_a_rank_that_never_comes_is_named():
    [error] = rendezvous([(tiny_config(), CPU)], size=3, patience=0.2)
    assert "ranks 1-2 of 3 didn't reach" in str(error) and f"by rank 0 on {HOST}" in str(error)


def test_ranks_with_different_configs_are_refused(tmp_path):
    command = tiny("parallel.tp=2", "run_dir=run_${oc.env:RANK}")
    done = finish(
        [*torchrun(sys.executable, 2), "-m", "runner", *command], tmp_path, environment(tmp_path)
    )
    assert done.returncode and "rank 1 has run_dir=run_1" in done.stderr
    assert not list(tmp_path.glob("*/checkpoints"))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("arrived", "diagnosis"), [([], "waiting for rank 3 on b"), ([3], "NCCL_SOCKET_IFNAME")]
)
def test_a_communicator_that_hangs_is_named_with_its_ranks_and_hosts(arrived, diagnosis):
    store, hosts, stuck = dist.HashStore(), ["a", "a", "b", "b"], threading.Event()
    for rank in arrived:
        ConnectDeadline(store, rank, hosts, CPU, 60)("dp", [1, 3], lambda: None)
    with pytest.raises(InfrastructureError, match=diagnosis) as error:
        ConnectDeadline(store, 1, hosts, CPU, 0.1)("dp", [1, 3], stuck.wait)
    stuck.set()
    assert "the dp communicator of rank 1 on a and rank 3 on b didn't connect" in str(error.value)


def test_the_deadline_holds_while_gloo_waits_in_the_store(tmp_path):
    """Rank 1 reaches the rendezvous, and then hangs."""
    (tmp_path / "hang.py").write_text(
        "import os, sys, time, torch.distributed as dist\n"
        "if os.environ['RANK'] == '1': dist.init_process_group = lambda *_, **__: time.sleep(600)\n"
        "from runner.__main__ import main\n"
        "sys.exit(main())"
    )
    command = tiny("parallel.tp=2", "run_dir=run", "parallel.connect_timeout_s=1")
    done = finish(
        [*torchrun(sys.executable, 2), "hang.py", *command], tmp_path, environment(tmp_path)
    )
    assert f"the default communicator of ranks 0-1 on {HOST} didn't connect" in done.stderr


@pytest.mark.fast
def test_many_ranks_are_named_briefly():
    assert name_ranks([0, 1, 2, 5, 8], "aaaaaabbb") == "ranks 0-2, 5 on a and rank 8 on b"
    hosts = [f"node{rank // 8}" for rank in range(1024)]
    assert name_ranks(range(1024), hosts).endswith("on node7 and those on 120 more hosts")


@pytest.mark.fast
def test_the_interface_is_the_one_that_reaches_rank_0():
    assert network.interface_towards(network.resolve("127.0.0.2")) == network.LOOPBACK_INTERFACE


@pytest.mark.parametrize(("hard", "printed"), [(4000, "3744"), (1024, "have `ulimit -Hn` raised")])
def test_a_rank_raises_its_limit_on_open_files(hard, printed):
    program = (
        "import resource; from runner.launch.network import raise_open_file_limit as raise_limit;"
        f"resource.setrlimit({resource.RLIMIT_NOFILE}, (1024, {hard})); raise_limit(340);"
        f"print(resource.getrlimit({resource.RLIMIT_NOFILE})[0])"
    )
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert printed in done.stdout + done.stderr
