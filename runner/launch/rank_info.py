"""A process's rank, and the size of its job."""

import multiprocessing
import os
import re
from dataclasses import dataclass

from runner.errors import InfrastructureError

# How the heartbeat's messages begin. A Slurm job's supervisor reads them too.
SILENT_WARNING = "warning: no sign of life from "
ANSWERS_AGAIN = "there is a sign of life again from "


class SilentRankError(InfrastructureError):
    """Communication failed because of the ranks that the message names."""


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the ranks that share this machine
    store_file: str | None = None  # the rendezvous file of the local launcher's ranks


def rank_info_from_environment() -> RankInfo | None:
    """This process's rank, if torchrun or srun started it as one of the ranks."""
    env = os.environ
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        return RankInfo(
            rank, size, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size))
        )
    # A batch script and a lone task have a SLURM_PROCID too, but they start their own ranks.
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        tasks_per_node = [
            int(tasks)
            for tasks, nodes in re.findall(
                r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]
            )
            for _ in range(int(nodes or 1))
        ]
        local_size = tasks_per_node[int(env["SLURM_NODEID"])]
        return RankInfo(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), local_size)
    return None


def is_launched_rank() -> bool:
    """Whether the local launcher started this process."""
    return multiprocessing.parent_process() is not None
