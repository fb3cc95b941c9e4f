"""How ranks find each other: through a key-value store that all of them can reach."""

import functools
import os
import random
import socket
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from runner.errors import RunError
from runner.files import write_atomically
from runner.launch import network
from runner.launch.rank_info import RankInfo
from runner.launch.slurm.attempt import ATTEMPT_VARIABLE

# The rendezvous timeout. Ranks can take very different times to load their code and data.
RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
LISTINGS_PER_S = 100


def rendezvous(rank_info: RankInfo) -> dist.Store:
    """Connect to the store, under a key prefix that no earlier rendezvous has used."""
    return dist.PrefixStore(_unused_key(rank_info, "rendezvous"), _store(rank_info))


def broadcast_from_rank_0(rank_info: RankInfo, name: str, choice: str) -> str:
    """What rank 0 chose for `name`."""
    store, key = _store(rank_info), _unused_key(rank_info, name)
    if rank_info.rank == 0:
        store.set(key, choice)
    return store.get(key).decode()


def _unused_key(rank_info: RankInfo, name: str) -> str:
    """The same on every rank at its n-th call for `name`, as a process may make several runs."""
    count = _store(rank_info).add(f"{name}: count of rank {rank_info.rank}", 1)
    return f"{name} {count}"


@functools.cache  # rank 0 serves the store, so it has to last as long as the process
def _store(rank_info: RankInfo) -> dist.Store:
    env = os.environ
    network.raise_open_file_limit(rank_info.world_size)
    if rank_info.store_file is not None:
        return dist.FileStore(rank_info.store_file, rank_info.world_size)
    if not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        return _store_under_srun(rank_info)
    host = network.LOOPBACK_ADDRESS if _is_on_one_machine(rank_info) else env["MASTER_ADDR"]
    port = int(env["MASTER_PORT"])
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(env["MASTER_ADDR"], port, timeout=RENDEZVOUS_TIMEOUT)
    elif rank_info.rank == 0:
        store = _serve(network.own_address(host), port, rank_info)
    else:
        store = dist.TCPStore(network.address_to_call(host), port, timeout=RENDEZVOUS_TIMEOUT)
    # torchrun's own store outlasts the ranks that it restarts.
    return dist.PrefixStore(f"lockstep {env.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _store_under_srun(rank_info: RankInfo) -> dist.Store:
    """Rank 0 takes a free port and posts it in a shared folder, as any fixed one may be taken."""
    env = os.environ
    step = "-".join(
        env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")
    )
    address_file = Path(env.get(ATTEMPT_VARIABLE, ".")) / f".lockstep-{step}"
    if rank_info.rank > 0:
        env["MASTER_ADDR"], port = _wait_for_file(address_file, rank_info.world_size).split()
        store = dist.TCPStore(env["MASTER_ADDR"], int(port), timeout=RENDEZVOUS_TIMEOUT)
        if store.add("ranks connected", 1) == rank_info.world_size - 1:
            address_file.unlink()
        return store
    host = env.get("MASTER_ADDR") or network.slurm_node_address(env["SLURMD_NODENAME"])
    address = network.own_address(
        network.LOOPBACK_ADDRESS if _is_on_one_machine(rank_info) else host
    )
    env["MASTER_ADDR"] = address
    store = _serve(address, 0, rank_info)
    write_atomically(address_file, f"{address} {store.port}")
    return store


def _is_on_one_machine(rank_info: RankInfo) -> bool:
    """Only torchrun and srun tell. Without their variables, `local_size` is a guess."""
    is_known = "LOCAL_WORLD_SIZE" in os.environ or "RANK" not in os.environ
    return is_known and rank_info.local_size == rank_info.world_size


def _serve(address: str, port: int, rank_info: RankInfo) -> dist.TCPStore:
    """A store that listens at `address` alone. Left to itself, it would on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server(
            (address, port), family=family, backlog=rank_info.world_size
        )
    except OSError as error:
        raise RunError(
            f"rank 0 can't listen at {address}, port {port}: {error.strerror}; "
            "check MASTER_ADDR and MASTER_PORT"
        ) from error
    return dist.TCPStore(
        address,
        listener.getsockname()[1],
        None,
        True,
        RENDEZVOUS_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _wait_for_file(address_file: Path, world_size: int) -> str:
    """The content of `address_file`. All ranks together poll about 100 times a second."""
    deadline = time.monotonic() + RENDEZVOUS_TIMEOUT.total_seconds()
    while (
        address_file not in address_file.parent.iterdir()
    ):  # list the folder, as NFS caches failed lookups
        if time.monotonic() > deadline:
            raise RunError(
                f"rank 0 never wrote {address_file.absolute()}; run in a folder that all nodes "
                "share, or set MASTER_ADDR and MASTER_PORT"
            )
        time.sleep(random.uniform(0.5, 1.5) * max(0.1, world_size / LISTINGS_PER_S))
    return address_file.read_text()
