"""How ranks find each other and check that they belong together, before any communicator exists.

1. `rendezvous` connects to a key-value store: a file under the local launcher, the agent's store
   under torchrun, or else a TCP store on rank 0, whose port srun's ranks read from a shared folder.
2. In `agree`, each rank posts its host, its GPU, and how its config differs from rank 0's.
3. Rank 0 reads them all, and posts an `Agreement`, or the error that every rank then raises.
"""

import functools
import itertools
import json
import os
import random
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from runner.config import keys
from runner.config.schema import Config
from runner.errors import InfrastructureError, InputError, RunError
from runner.files import write_atomically
from runner.launch import network
from runner.launch.rank_info import RankInfo
from runner.launch.slurm import scontrol
from runner.launch.slurm.attempt import ATTEMPT_VARIABLE

# Ranks can take very different times to load their code and data.
RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
LISTINGS_PER_S = 100
HOSTS_NAMED = 8


def rendezvous(rank_info: RankInfo) -> dist.Store:
    """Connect to the store, under a key prefix that no earlier rendezvous has used."""
    return dist.PrefixStore(_unused_key(rank_info, "rendezvous"), _store(rank_info))


def broadcast_from_rank_0(rank_info: RankInfo, name: str, choice: str) -> str:
    """What rank 0 chose for `name`."""
    store, key = _store(rank_info), _unused_key(rank_info, name)
    if rank_info.rank == 0:
        store.set(key, choice)
    return store.get(key).decode()


@dataclass(frozen=True)
class _RankReport:
    host: str
    gpu: str | None  # its UUID
    differences: list[str]  # the keys in which its config differs from rank 0's
    store_address: str | None  # rank 0's IP address, as this rank sees it


@dataclass(frozen=True)
class Agreement:
    hosts: list[str]  # by rank
    gpus: int  # how many different ones the ranks have
    store_address: str | None  # rank 0's IP address, unless all ranks reach it on loopback

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU, so ranks that share GPUs communicate through gloo."""
        return "nccl" if self.gpus == len(self.hosts) else "gloo"


def agree(
    store: dist.Store,
    rank_info: RankInfo,
    config: Config,
    device: torch.device,
    patience: timedelta,
) -> Agreement:
    """Wait for all ranks, and raise on each of them unless they can train together."""
    values = keys.values(config) | {"device": None}  # devices are compared separately
    if rank_info.rank == 0:
        store.set("config", json.dumps(values))
    store.wait(["config"], patience)
    on_rank_0 = json.loads(store.get("config"))
    address = os.environ.get("MASTER_ADDR") if rank_info.store_file is None else None
    report = _RankReport(
        host=socket.gethostname(),
        gpu=str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
        differences=[keys.spell(key, v) for key, v in values.items() if on_rank_0.get(key) != v],
        store_address=address and network.resolve(address),
    )
    store.set(f"report/{rank_info.rank}", json.dumps(asdict(report)))
    if rank_info.rank == 0:
        store.set("verdict", json.dumps(_verdict(store, rank_info.world_size, config, patience)))
    store.wait(["verdict"], 2 * patience)
    verdict = json.loads(store.get("verdict"))
    if "error" not in verdict:
        return Agreement(**verdict)
    if store.add("informed", 1) == verdict["present"]:
        store.set("all informed", "")
    store.wait(["all informed"], patience)  # rank 0 hosts the store, so it must not exit yet
    if "suspects" in verdict:
        raise InfrastructureError(verdict["error"], verdict["suspects"])
    raise InputError(verdict["error"])


def expects_gpus(config: Config) -> bool:
    """Whether this is a submitted job that was given GPUs, so that a missing one is a fault."""
    launcher = config.launcher
    return launcher.name == "slurm" and launcher.asks_for_gpus and config.device != "cpu"


def name_ranks(ranks: Iterable[int], hosts: Sequence[str] | Mapping[int, str] | None = None) -> str:
    """Such as `ranks 0-3, 6 on node1 and rank 8 on node2`."""
    by_host = defaultdict(list)
    for rank in sorted(ranks):
        by_host["" if hosts is None else f" on {hosts[rank]}"].append(rank)
    parts = [f"rank{'s' if on[1:] else ''} {_ranges(on)}{host}" for host, on in by_host.items()]
    more = [f"those on {len(parts) - HOSTS_NAMED} more hosts"] if parts[HOSTS_NAMED:] else []
    return " and ".join(parts[:HOSTS_NAMED] + more)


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
    host = env.get("MASTER_ADDR") or scontrol.node_address()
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
    while address_file not in address_file.parent.iterdir():  # NFS would cache a failed `exists`
        if time.monotonic() > deadline:
            raise RunError(
                f"rank 0 never wrote {address_file.absolute()}; run in a folder that all nodes "
                "share, or set MASTER_ADDR and MASTER_PORT"
            )
        time.sleep(random.uniform(0.5, 1.5) * max(0.1, world_size / LISTINGS_PER_S))
    return address_file.read_text()


def _verdict(store: dist.Store, size: int, config: Config, patience: timedelta) -> object:
    reports = _wait_for_reports(store, size, patience)
    try:
        if missing := set(range(size)) - reports.keys():
            hosts = {rank: report.host for rank, report in reports.items()}
            raise InfrastructureError(
                f"{name_ranks(missing)} of {size} didn't reach the rendezvous within "
                f"{patience.total_seconds():g} s; it was reached by {name_ranks(hosts, hosts)}",
                sorted(missing),
            )
        return asdict(_agreement(list(reports.values()), config))
    except InputError as error:
        return {"error": str(error), "present": len(reports)}
    except InfrastructureError as error:
        return {"error": str(error), "present": len(reports), "suspects": error.suspects}


def _wait_for_reports(store: dist.Store, size: int, patience: timedelta) -> dict[int, _RankReport]:
    """Those of the ranks that arrive in time."""
    names = {rank: f"report/{rank}" for rank in range(size)}
    try:
        store.wait(list(names.values()), patience)
    except RuntimeError:  # the type of a time-out differs between the kinds of store
        names = {rank: name for rank, name in names.items() if store.check([name])}
    texts = store.multi_get(list(names.values()))
    return {rank: _RankReport(**json.loads(text)) for rank, text in zip(names, texts, strict=True)}


def _agreement(reports: Sequence[_RankReport], config: Config) -> Agreement:
    hosts = [report.host for report in reports]
    if others := [rank for rank, report in enumerate(reports) if report.differences]:
        raise InputError(
            f"the config of {name_ranks(others, hosts)} differs from rank 0's: rank {others[0]} "
            f"has {', '.join(reports[others[0]].differences)}. Every rank must compose the same "
            "config, so a value can't depend on the clock or on a rank's environment"
        )
    places = [(report.host, report.gpu) for report in reports]
    gpus = Counter(place for place in places if place[1])
    without = [rank for rank, report in enumerate(reports) if report.gpu is None]
    if without and gpus:
        raise InfrastructureError(
            f"PyTorch finds no GPU for {name_ranks(without, hosts)}; check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES there, or use device=cpu",
            without,
        )
    if 0 < len(gpus) < len(reports) and expects_gpus(config):
        sharing = [rank for rank, place in enumerate(places) if gpus[place] > 1]
        raise InfrastructureError(
            f"the job asked for a GPU for each of its {len(reports)} ranks, but only {len(gpus)} "
            f"are visible, so {name_ranks(sharing, hosts)} would have to share",
            sharing,
        )
    addresses = (report.store_address for report in reports if report.store_address)
    return Agreement(
        hosts, len(gpus), next(itertools.filterfalse(network.is_loopback, addresses), None)
    )


def _ranges(numbers: Sequence[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in run] for _, run in groups)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
