"""Deciding `parallel.dp=auto` at a start: from the ranks that were started, or from the machine."""

import logging
import os

import torch

from runner.config.batches import micro_batch
from runner.config.memory import GIB
from runner.config.replicas import dp_unit, legal_dps, with_dp
from runner.config.schema import Config
from runner.errors import InputError
from runner.job.automatic import activation_bytes_per_token, state_bytes, with_planned_choices
from runner.launch.rank_info import rank_info_from_environment
from runner.launch.ranks import MAX_LOCAL_RANKS
from runner.process import available_memory, granted_cores

log = logging.getLogger(__name__)

PROCESS_BYTES = GIB // 2  # Python, PyTorch and their buffers
USABLE_HOST_MEMORY = 0.8  # of what is available, as the estimate is rough


def with_dp_at_hand(config: Config) -> Config:
    """The job's device and model must be known."""
    if not config.has_auto_dp or not config.purpose.loads_weights:
        return config
    if rank_info := rank_info_from_environment():
        dp, reason = _of_started_ranks(config, rank_info.world_size)
    elif config.is_submitted or not config.purpose.runs_model:  # a lone task, or an export
        return config
    else:
        dp, reason = _of_this_machine(config)
    log.info("chose parallel.dp=%d, as %s", dp, reason)
    return with_dp(config, dp)


def _of_started_ranks(config: Config, ranks: int) -> tuple[int, str]:
    """Ranks that can't be used are refused, as they would hold their GPUs without a sign of it."""
    size, legal = config.parallel.replica_size, legal_dps(config, ranks)
    if legal and legal[-1] * size == ranks:
        return legal[-1], f"that takes the {_counted(ranks, 'rank')} at hand"
    unit = dp_unit(config) * size
    if ranks % unit:
        reason = (
            f"{config.parallel.product} in the smallest layout, so it takes multiples of {unit}"
        )
    else:
        reason = "a step has too few micro-batches to give one to each replica"
    raise InputError(
        f"parallel.dp=auto can't use the {_counted(ranks, 'rank')} that torchrun or srun started: "
        f"{reason}; start {legal[-1] * size if legal else unit}"
    )


def _of_this_machine(config: Config) -> tuple[int, str]:
    if config.device == "cuda":
        ranks = torch.cuda.device_count()
        reason = f"this machine has {_counted(ranks, 'GPU')}"
    else:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = config.launcher.threads or (int(asked) if asked.isdigit() else 0) or 1
        ranks = (cores := granted_cores()) // threads
        reason = f"it may use {_counted(cores, 'core')}, with {threads} for each rank"
    size, unit = config.parallel.replica_size, dp_unit(config)
    ranks = min(ranks, MAX_LOCAL_RANKS)
    legal = legal_dps(config, ranks) or [unit]  # whose ranks share the devices
    if (legal[-1] + unit) * size <= ranks:
        reason = "a step has no micro-batches for more"
    if config.device == "cuda":
        return legal[-1], reason
    memory = available_memory()
    fitting = (
        dp for dp in reversed(legal) if _host_bytes(config, dp) < USABLE_HOST_MEMORY * memory
    )
    if (dp := next(fitting, unit)) < legal[-1]:
        reason = f"more wouldn't fit in the {memory / GIB:.1f} GiB of memory that are available"
    return dp, reason


def _host_bytes(config: Config, dp: int) -> float:
    """Roughly what all ranks take together."""
    config = with_planned_choices(with_dp(config, dp))
    tokens = micro_batch(config) * config.data.seq_len / config.parallel.cp
    each = PROCESS_BYTES + state_bytes(config) + tokens * activation_bytes_per_token(config)
    return each * config.parallel.world_size


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
