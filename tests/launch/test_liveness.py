"""Silent ranks are named, none outlives its launcher, and none listens beyond this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from benchmarks.runs import torchrun
from runner.errors import InfrastructureError, InputError
from runner.launch import local, network
from runner.launch.liveness import Heartbeat
from runner.launch.slurm.supervisor import _Ending
from tests.support import on_ranks, tiny_config
from tests.support.launching import caught, environment, runner, trapped, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's signals")

HOST = socket.gethostname()


def stop_one(mesh, config, rank):
    mesh.host.all_gather_object(None)
    if mesh.rank == rank:
        os.kill(os.getpid(), signal.SIGSTOP)


def test_a_stopped_rank_is_named_at_once_and_in_the_error(capfd, monkeypatch):
    monkeypatch.setattr(local, "GRACE_S", 0.1)
    rank, config = 0, tiny_config("parallel.dp=3", "parallel.timeout_s=3")
    with pytest.raises(InfrastructureError, match=f"^rank {rank} on {HOST} went silent"):
        on_ranks(stop_one, config, rank)
    said = capfd.readouterr().err
    assert said.count("no sign of life") == said.count(f"from rank {rank} on {HOST} for 1.5 s") == 1

    ending = _Ending()  # on GPUs, NCCL's watchdog aborts a healthy rank instead
    for line in [*said.splitlines(), "srun: error: node1: task 2: Aborted"]:
        ending.read_line(line)
    cause = ending.result(ended_by_slurm=False, may_retry=True).cause
    assert f"failure: rank {rank} on {HOST} went silent, and then rank 2 died" in cause


def sleep_on_one(mesh, config):
    time.sleep(3600 * mesh.rank)


def test_a_rank_that_hangs_with_a_heartbeat_is_named_in_the_error(capfd, monkeypatch):
    monkeypatch.setattr(local, "GRACE_S", 0.1)
    with pytest.raises(InfrastructureError, match=r"^rank 1 didn't respond, and rank 0 failed"):
        on_ranks(sleep_on_one, tiny_config("parallel.dp=2", "parallel.timeout_s=2"))
    assert "no sign of life" not in capfd.readouterr().err


def test_a_busy_rank_is_not_silent_and_one_that_returns_is_cleared(capfd):
    store = dist.HashStore()
    first, second = (Heartbeat(store, rank, "ab", timeout_s=1) for rank in range(2))
    with first.beating():
        until(lambda: first.silent == [1], "the silence")
        time.sleep(0.2)
        with second.beating():
            until(lambda: not first.silent, "the beats")
            busy_until = time.monotonic() + 1.2
            while time.monotonic() < busy_until:  # as a compile does, for over two silences
                assert not first.silent
    warning, cleared = capfd.readouterr().err.splitlines()
    assert "no sign of life from rank 1 on b" in warning and "again from rank 1 on b" in cleared


@pytest.mark.fast
def test_a_store_that_does_not_answer_stands_for_rank_0(capfd):
    stuck = threading.Event()
    store = SimpleNamespace(set=lambda *_: None, multi_get=lambda _: stuck.wait())
    heartbeat = Heartbeat(store, 1, "ab", timeout_s=0.2)
    with pytest.raises(InfrastructureError, match=r"^rank 0 on a went silent"), heartbeat.beating():
        until(lambda: "from rank 0 on a" in capfd.readouterr().err, "the warning")
        raise dist.DistError("timed out")


def listening(processes):
    sockets = (found for process in processes for found in process.net_connections("inet"))
    return [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def started(command, folder, **variables):
    env = environment(folder, **variables)
    for library in ("GLOO", "NCCL"):
        env.pop(f"{library}_SOCKET_IFNAME", None)
    with psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def kill_while_stopped(launcher, rank):
    everyone = launcher.children(recursive=True)
    try:
        os.kill(rank, signal.SIGSTOP)
        launcher.kill()
        until(lambda: all(map(has_ended, everyone)), "all processes to end")
    finally:
        for process in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def test_local_ranks_listen_on_loopback_and_a_stopped_one_dies_with_its_launcher(tmp_path):
    with started(runner(*trapped("run_dir=run", "parallel.tp=2")), tmp_path) as launcher:
        rank = caught(tmp_path)
        assert {at.ip for at in listening(launcher.children(recursive=True))} == {"127.0.0.1"}
        kill_while_stopped(launcher, rank)


def test_under_torchrun_each_run_has_its_own_folder_and_ranks_die_with_it(tmp_path):
    """Rank 0 comes late to the second run, so that rank 1 could read the first one's folder."""
    arguments = trapped("parallel.tp=2")
    (tmp_path / "twice.py").write_text(
        "import os, time\nfrom runner import api\n"
        f"api.run([*{arguments}, 'train.stop_at=1'])\n"
        "time.sleep(1.1 * (os.environ['RANK'] == '0'))\n"
        f"api.run([*{arguments}, 'seed=1'])"
    )
    with started([*torchrun(sys.executable, 2), "twice.py"], tmp_path) as launcher:
        until(lambda: launcher.poll() is not None or (tmp_path / "reached").exists(), "the trap")
        assert launcher.poll() is None
        assert {at.ip for at in listening(launcher.children())} == {"127.0.0.1"}
        kill_while_stopped(launcher, caught(tmp_path))
    runs = sorted((tmp_path / "outputs").iterdir())
    assert [len(list(run.glob("logs/rank_*.log"))) for run in runs] == [2, 2]
    assert [len((run / "metrics.jsonl").read_text().splitlines()) for run in runs] == [1, 2]


def address_of_store(mesh, config, variables):
    """Where rank 0 of two would listen, in a process that has no store yet."""
    from runner.launch.rank_info import rank_info_from_environment
    from runner.launch.rendezvous import rendezvous

    before = listening([psutil.Process()])
    os.environ.update(variables)
    rendezvous(rank_info_from_environment())
    return [at.ip for at in listening([psutil.Process()]) if at not in before]


BY_HAND = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.2", "MASTER_PORT": "0"}
BY_SRUN = {
    **{f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")},
    **{"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.2"},
}


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        (BY_HAND, "127.0.0.2"),
        (BY_HAND | {"LOCAL_WORLD_SIZE": "2"}, "127.0.0.1"),
        (BY_SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, "127.0.0.2"),
        (BY_SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2"}, "127.0.0.1"),
    ],
)
def test_the_store_listens_at_one_address(tmp_path, variables, address):
    """127.0.0.2 stands for the address of rank 0's node."""
    variables = variables | {"LOCKSTEP_ATTEMPT": str(tmp_path)}
    assert on_ranks(address_of_store, tiny_config("parallel.dp=2"), variables) == [[address]] * 2


@pytest.mark.fast
def test_a_node_whose_name_stands_for_loopback_uses_its_outer_address(monkeypatch):
    def having(*addresses):
        entries = [SimpleNamespace(family=socket.AF_INET, address=at) for at in addresses]
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"all": entries})

    monkeypatch.setattr(network, "resolve", {"node": "127.0.1.1", "fast": "192.0.2.2"}.get)
    having("127.0.0.1", "192.0.2.1")
    assert network.own_address("node") == "192.0.2.1"
    assert network.address_to_call("node") == "192.0.2.1", "as seen by rank 1, on the same node"
    assert network.address_to_call("fast") == "fast"
    having("127.0.0.1", "192.0.2.1", "192.0.2.2")
    assert network.own_address("fast") == "192.0.2.2"
    with pytest.raises(InputError, match=r"MASTER_ADDR to one of 192.0.2.1, 192.0.2.2"):
        network.own_address("node")
