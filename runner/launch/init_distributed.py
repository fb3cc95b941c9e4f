"""Making this process a rank: its device, threads, allocator and connections."""

import contextlib
import ctypes
import functools
import logging
import os
import platform
import signal
import socket
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.errors import GpuError, InfrastructureError, InputError, SignalledError
from runner.kernels.threads import reproducible_threads
from runner.launch.liveness import ConnectDeadline, Heartbeat
from runner.launch.network import LOOPBACK_INTERFACE, interface_towards
from runner.launch.rank_info import RankInfo, is_launched_rank
from runner.launch.rendezvous import RENDEZVOUS_TIMEOUT, Agreement, agree, expects_gpus, rendezvous
from runner.process import usable_cores
from runner.tracking.logs import set_up_console

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


@contextlib.contextmanager
def init_distributed(rank_info: RankInfo, config: Config) -> Iterator[Mesh]:
    set_up_console(prints=rank_info.rank == 0)
    _tune_allocator(fully_sharded=config.ddp.name == "fsdp" and config.parallel.replicas > 1)
    device, connected = _select_device(config, rank_info), rank_info.world_size > 1
    torch.set_num_threads(config.launcher.threads or _share_of_cores(rank_info.local_size))
    is_exact_on_cpu = config.train.exact and device.type == "cpu"
    threads = reproducible_threads() if is_exact_on_cpu else contextlib.nullcontext()

    def barrier_and_destroy() -> None:
        if connected:
            mesh.host.all_gather_object(None)
            dist.destroy_process_group()

    with threads, _connect(rank_info, config, device) as mesh:
        try:
            yield mesh
        except SignalledError:  # all ranks raise it; after other errors the barrier could hang
            if connected:  # srun kills the rest once one rank exits, which changes their status
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            barrier_and_destroy()
            raise
        barrier_and_destroy()


def choose_device(config: Config) -> str:
    """`cpu` or `cuda`. Refuses a run that should be on GPUs, if this machine shows none."""
    if config.device != "cpu" and torch.cuda.device_count():
        return "cuda"
    problem = f"PyTorch finds no GPU on {socket.gethostname()}; check nvidia-smi, or use device=cpu"
    has_cuda = torch.backends.cuda.is_built()  # without which no node is to blame
    if expects_gpus(config) and (config.device == "cuda" or has_cuda):
        kind = GpuError if has_cuda else InfrastructureError
        raise kind(f"the job was given GPUs, but {problem}")
    if config.device == "cuda":
        raise InputError(f"device=cuda, but {problem}")
    return "cpu"


def _select_device(config: Config, rank_info: RankInfo) -> torch.device:
    """With fewer GPUs than local ranks, GPUs are assigned round-robin."""
    if choose_device(config) == "cpu":
        return torch.device("cpu")
    _choose_kernels(config)
    device = torch.device("cuda", rank_info.local_rank % torch.cuda.device_count())
    try:
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except RuntimeError as error:  # a driver may list a GPU on which CUDA can't start
        raise GpuError(f"{device} on {socket.gethostname()} fails: {error}") from error
    return device


def _choose_kernels(config: Config) -> None:
    torch.set_float32_matmul_precision("high" if config.precision.tf32 else "highest")
    deterministic = config.train.must_repeat
    if deterministic:
        # cuBLAS and NCCL read these when they are first used. A ring always adds in one order.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("NCCL_ALGO", "Ring")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)


@contextlib.contextmanager
def _connect(rank_info: RankInfo, config: Config, device: torch.device) -> Iterator[Mesh]:
    if rank_info.world_size == 1:
        yield Mesh(config.parallel, 0, device)
        return
    store, layout = rendezvous(rank_info), config.parallel
    agreed = agree(store, rank_info, config, device, RENDEZVOUS_TIMEOUT)
    if 0 < agreed.gpus < rank_info.world_size:
        log.info(
            "%d ranks share %d GPU%s, and communicate through the host instead of NCCL",
            rank_info.world_size,
            agreed.gpus,
            "s" if agreed.gpus > 1 else "",
        )
    _choose_interfaces(agreed, rank_info)
    # Each gets a connection of its own, as one is locked while it waits.
    new_connection = store.clone  # type: ignore[attr-defined]
    deadline = ConnectDeadline(
        new_connection(), rank_info.rank, agreed.hosts, device, layout.connect_timeout_s
    )
    heartbeat = Heartbeat(new_connection(), rank_info.rank, agreed.hosts, layout.timeout_s)
    initialize = functools.partial(
        dist.init_process_group,
        agreed.backend,
        timeout=timedelta(seconds=layout.timeout_s),
        world_size=rank_info.world_size,
        rank=rank_info.rank,
        store=store,
    )
    deadline("default", range(rank_info.world_size), initialize)
    nccl = agreed.backend == "nccl"
    mesh = Mesh(layout, rank_info.rank, device, connected=True, nccl=nccl, deadline=deadline)
    mesh.gpus = agreed.gpus
    with heartbeat.beating():
        yield mesh


def _choose_interfaces(agreed: Agreement, rank_info: RankInfo) -> None:
    """On one machine, gloo and NCCL listen on loopback, unless the user has chosen otherwise."""
    on_one_machine = len(set(agreed.hosts)) == 1 and rank_info.local_size == rank_info.world_size
    if on_one_machine or agreed.store_address is None:
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    # Left alone, gloo uses the address of the host's name, which other hosts may not reach.
    # NCCL picks one interface itself, and prefers InfiniBand's.
    elif interface := interface_towards(agreed.store_address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _tune_allocator(fully_sharded: bool) -> None:
    """Have glibc reuse the memory of freed tensors, rather than fault in new pages every step.

    FSDP gets the opposite. It gathers and frees a layer at a time, and glibc can't fit an aligned
    tensor into the hole left by one of equal size, so the heap would outgrow the unsharded model.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if fully_sharded:
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 20)
    else:
        libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def _share_of_cores(local_ranks: int) -> int:
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(asked))
    if "SLURM_CPUS_PER_TASK" in os.environ and not is_launched_rank():  # this task's alone
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    return max(1, min(usable_cores(), torch.get_num_threads()) // local_ranks)
