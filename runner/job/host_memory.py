"""Refusing a model that can't fit in this machine's memory.

Linux grants more memory than it has and then kills the process, which could print no message.
"""

import psutil

from runner.config.memory import GIB
from runner.config.schema import Config
from runner.errors import InputError
from runner.launch.rank_info import rank_info_from_environment
from runner.resolve.teacher import teacher_of


def check_host_memory(config: Config) -> None:
    """Compares a lower bound: one copy of the weights and, in training, of their state."""
    from runner.distributed.placement import placement_of
    from runner.kernels.matmul import DTYPES
    from runner.models.describe import declared_tensors
    from runner.transforms import all_transforms

    if config.device != "cpu" or rank_info_from_environment() is not None:
        return
    tensors = declared_tensors(config, all_transforms()).values()
    parameters = sum(tensor.numel() for tensor in tensors)
    frozen = sum(tensor.numel() for tensor in tensors if placement_of(tensor).frozen_base)
    copies = 1
    if config.purpose.optimizes and not config.train.freeze and not config.model.provider:
        copies = 4 if config.optim.name == "adamw" else 2  # gradients, and Adam's two moments
    needed = 4 * copies * (parameters - frozen) + DTYPES[config.precision.name].itemsize * frozen
    teacher = teacher_of(config)
    taught = sum(t.numel() for t in declared_tensors(teacher).values()) if teacher else 0
    needed += DTYPES[config.precision.name].itemsize * taught
    if needed > (memory := psutil.virtual_memory().total + psutil.swap_memory().total):
        also = f" and the {taught:,} of objective.teacher" if taught else ""
        raise InputError(
            f"the model's {parameters:,} parameters{also} need at least {needed / GIB:,.1f} GiB of "
            f"memory, but this machine has {memory / GIB:,.1f} GiB; choose a smaller model.hidden "
            "or model.layers, or see task=plan for a cluster that it fits"
        )
