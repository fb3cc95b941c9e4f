"""Making this process a rank: its device, threads, allocator and connections."""

import contextlib
import ctypes
import os
import platform
import signal
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from runner.config.errors import InputError, SignalledError
from runner.config.schema import Config
from runner.launch.meeting import meet
from runner.launch.seat import Seat, is_launched_rank
from runner.parallel.mesh import Mesh
from runner.tracking.logs import set_up_console

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


@contextlib.contextmanager
def take_seat(seat: Seat, config: Config) -> Iterator[Mesh]:
    set_up_console(speaks=seat.rank == 0)
    _tune_allocator(fully_sharded=config.ddp.name == "fsdp" and config.parallel.dp > 1)
    torch.set_num_threads(config.launcher.threads or _share_of_cores(seat.local_size))
    device = torch.device(choose_device(config.device, seat.local_size))
    if device.type == "cuda":
        device = torch.device("cuda", seat.local_rank)
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high" if config.precision.tf32 else "highest")
    connected = seat.world_size > 1
    if connected:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            timeout=timedelta(seconds=config.parallel.timeout_s),
            world_size=seat.world_size,
            rank=seat.rank,
            store=meet(seat),
        )
    mesh = Mesh(config.parallel, seat.rank, device, connected)

    def leave_together() -> None:
        if connected:
            mesh.host.gather_objects(None)
            dist.destroy_process_group()

    try:
        yield mesh
    except SignalledError:  # all ranks raise it; after other errors the others may never come
        if connected:  # the first to exit has srun end the rest, which would change their status
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        leave_together()
        raise
    leave_together()


def choose_device(asked: str, local_ranks: int) -> str:
    """`cpu` or `cuda`, for `local_ranks` ranks on this machine."""
    gpus = 0 if asked == "cpu" else torch.cuda.device_count()
    if asked == "cuda" and not gpus:
        raise InputError("device=cuda, but PyTorch finds no GPU here; use device=cpu")
    if 0 < gpus < local_ranks:
        raise InputError(
            f"the layout puts {local_ranks} ranks on this machine, which has {gpus} GPU(s), and "
            "each rank needs its own; use device=cpu, or a smaller parallel.tp × pp × dp"
        )
    return "cuda" if gpus else "cpu"


def _tune_allocator(fully_sharded: bool) -> None:
    """Have glibc reuse the memory of freed tensors, rather than fault in new pages every step.

    FSDP gets the opposite. It gathers and frees a layer at a time, and glibc can't fit an aligned
    tensor into the hole that its like has left, so the heap would outgrow the unsharded model.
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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, torch.get_num_threads()) // local_ranks)
