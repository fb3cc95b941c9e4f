"""The one way to run work on a layout's ranks, whoever starts their processes."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from runner.config.schema import Config
from runner.errors import InputError, reporting_shortages
from runner.launch import local
from runner.launch.rank_info import RankInfo, rank_info_from_environment

if TYPE_CHECKING:
    from runner.distributed.mesh import Mesh


T = TypeVar("T")
MAX_LOCAL_RANKS = 128
PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def run_on_ranks(work: Callable[["Mesh"], T], config: Config) -> T:
    """Call `work` on each rank and return rank 0's result, or under torchrun or srun this rank's.

    `work` must be picklable. A layout of one rank runs in the calling process.
    """
    from runner.launch.init_distributed import init_distributed

    rank_info, size = rank_info_from_environment(), config.parallel.world_size
    if rank_info is None and size > 1:
        return local.run_processes(work, config)
    with reporting_shortages(), init_distributed(rank_info or RankInfo(), config) as mesh:
        return work(mesh)


def prepare_to_run(config: Config, preload: Sequence[str]) -> None:
    """Check the number of processes. Local ranks start importing `preload` in the background."""
    rank_info, parallel = rank_info_from_environment(), config.parallel
    if rank_info is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        _die_with_parent()
    if rank_info and rank_info.world_size != parallel.world_size and not config.has_auto_dp:
        raise InputError(
            f"{rank_info.world_size} processes were started, but {parallel.product} = "
            f"{parallel.world_size}; make them equal"
        )
    may_grow = config.has_auto_dp and config.purpose.runs_model and not config.is_submitted
    if rank_info is None and (parallel.world_size > 1 or may_grow):
        local.warm_up(preload)


def check_local_size(config: Config) -> None:
    """Refuse a layout whose processes would swamp this machine, if it has to start them all."""
    size, (*keys, last) = config.parallel.world_size, config.parallel.grid
    if size > MAX_LOCAL_RANKS and rank_info_from_environment() is None:
        raise InputError(
            f"parallel.{', parallel.'.join(keys)} and parallel.{last} give {size:,} ranks, but the "
            f"limit on one machine is {MAX_LOCAL_RANKS}; lower them, or use launcher=slurm or "
            "torchrun"
        )


def agreed(name: str, choice: str) -> str:
    """Rank 0's `choice`, where each process under torchrun or srun would make its own."""
    if (rank_info := rank_info_from_environment()) is None or rank_info.world_size == 1:
        return choice
    from runner.launch.rendezvous import broadcast_from_rank_0

    return broadcast_from_rank_0(rank_info, name, choice)


def is_rank_0() -> bool:
    """Whether this is the one process that prints messages and locks the run's folder."""
    rank_info = rank_info_from_environment()
    return rank_info is None or rank_info.rank == 0


def _die_with_parent() -> None:
    """torchrun puts each rank in a session of its own, where it would outlive a killed torchrun."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
