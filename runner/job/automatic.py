"""Choosing what the config leaves to the machine: precision, compilation and the micro-batch.

The choices replace `auto` in the job's config, so the ranks never see that value, and `config.yaml`
and the checkpoints record them. On a CPU they are fp32 and eager mode.
"""

import importlib.util
import json
import logging
import os
import shutil
import socket
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from runner.assembly import flops_per_token
from runner.config import batches, keys
from runner.config.batches import Progress
from runner.config.schema import Config
from runner.config.task import task_named
from runner.config.timeline import Timeline
from runner.config.training import AUTOMATIC
from runner.errors import InfrastructureError
from runner.job.micro_batch import gpu_micro_batch_tokens
from runner.launch.agreement import expects_gpus
from runner.launch.rank_info import rank_info_from_environment
from runner.launch.ranks import agreed
from runner.train.callbacks.speed import peak_tflops_of

log = logging.getLogger(__name__)

AMPERE = 8  # the first compute capability with bf16, and the first that Triton supports
# We expect compiling to take up to 20 s and to save a third of the time, which repays a minute.
SHORTEST_COMPILED_RUN_S = 60
# For estimating an eager run's time. A GPU whose peak isn't known is taken as a workstation's.
EAGER_MFU, UNKNOWN_PEAK_TFLOPS = 0.3, 150
EAGER_HOST_S = 1e-3  # to launch a block's forward and backward pass


class Gpu(NamedTuple):
    name: str
    capability: int  # the major version
    memory: int  # one rank's share, in bytes


class Choice(NamedTuple):
    key: str
    value: str | bool | int
    reason: str  # empty where it goes without saying


def with_automatic_choices(config: Config) -> Config:
    """The job's device, model and length must be known."""
    if not task_named(config.task).runs_model:
        return _replace_auto(config, precision="fp32", compiles=False)
    gpu = _smallest_gpu(config) if config.device == "cuda" else None
    own = json.dumps(list(_choices(config, gpu)))
    # Under torchrun or srun each rank gets here, and their machines may differ.
    choices = [Choice(*choice) for choice in json.loads(agreed("automatic choices", own))]
    for key, value, reason in choices:
        if reason:
            log.info("chose %s, as %s", keys.spell(key.removesuffix(".name"), value), reason)
    # The precision changes what is trained, so it stays with the run.
    chosen = [*config.from_machine, *(key for key, _, _ in choices if key != "precision.name")]
    return keys.replace(
        config, {key: value for key, value, _ in choices} | {"from_machine": chosen}
    )


def with_planned_choices(config: Config) -> Config:
    """For `task=plan`: those of a long run on recent GPUs or, with `device=cpu`, on CPUs."""
    on_gpus = config.device != "cpu"
    precision = "bf16" if on_gpus and not config.precision.tf32 else "fp32"
    return _replace_auto(config, precision, compiles=on_gpus and not _must_repeat(config))


def _replace_auto(config: Config, precision: str, *, compiles: bool) -> Config:
    choices, values = zip(AUTOMATIC, (precision, compiles), strict=True), keys.values(config)
    return keys.replace(config, {key: choice for key, choice in choices if values[key] == "auto"})


def _choices(config: Config, gpu: Gpu | None) -> Iterator[Choice]:
    """Each depends on those before it."""
    trains, train = task_named(config.task).optimizes, config.train
    if config.precision.name == "auto":
        yield (choice := _precision(config, gpu))
        config = keys.replace(config, {choice.key: choice.value})
    # Under `train.exact` it defines the run. Of a user's own code we don't know the memory.
    is_decided = train.micro_batch or train.micro_batch_tokens or train.exact
    if gpu and trains and not is_decided and not (config.model.own_code or config.model.loss):
        reason = f"that suits the model and {gpu.memory / 2**30:.0f} GiB of memory"
        tokens = gpu_micro_batch_tokens(config, gpu.memory)
        yield (choice := Choice("train.micro_batch_tokens", tokens, reason))
        config = keys.replace(config, {choice.key: choice.value})
    if train.compile == "auto":
        compiles, reason = _compiles(config, gpu) if trains else (False, "")
        yield Choice("train.compile", compiles, reason)


def _precision(config: Config, gpu: Gpu | None) -> Choice:
    if gpu is None:
        return Choice("precision.name", "fp32", "")
    if config.precision.tf32:
        return Choice("precision.name", "fp32", "precision.tf32 is for fp32 matmuls")
    if gpu.capability < AMPERE:
        return Choice("precision.name", "fp32", f"{gpu.name} has no bf16; precision=fp16 is faster")
    return Choice("precision.name", "bf16", f"{gpu.name} has it")


def _compiles(config: Config, gpu: Gpu | None) -> tuple[bool, str]:
    if gpu is None:
        return False, ""
    if _must_repeat(config):
        return False, "the compiler picks kernels by timing them, so a run might not repeat"
    if gpu.capability < AMPERE:
        return False, f"Triton doesn't support {gpu.name}"
    if _eager_seconds(config, gpu) < SHORTEST_COMPILED_RUN_S:
        return False, "the run is too short to repay it"
    if missing := _missing_for_triton():
        return False, f"this machine lacks {missing}; with that, steps would be faster"
    return True, "the run is long enough to repay it"


def _must_repeat(config: Config) -> bool:
    return config.train.exact or config.train.deterministic


def _eager_seconds(config: Config, gpu: Gpu) -> float:
    """A rough estimate, for the whole run, so that each of its launches makes the same choice."""
    end, layout = Timeline(config).end(Progress()), config.parallel
    speed = EAGER_MFU * 1e12 * (peak_tflops_of(gpu.name) or UNKNOWN_PEAK_TFLOPS)
    on_gpu = end.nominal_tokens * flops_per_token(config) / (layout.world_size * speed)
    passes = end.samples / (layout.dp * batches.micro_batch(config))
    return max(on_gpu, passes * config.model.blocks / layout.pp * EAGER_HOST_S)


def _missing_for_triton() -> str | None:
    """Triton builds a Python extension at run time, which a cluster's nodes may be unable to."""
    if importlib.util.find_spec("triton") is None:
        return "the triton package"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "a C compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers (python3-dev)"
    return None


def _smallest_gpu(config: Config) -> Gpu:
    """Of those that this machine's ranks use."""
    rank_info, count = rank_info_from_environment(), torch.cuda.device_count()
    ranks = rank_info.local_size if rank_info else config.parallel.world_size
    try:
        gpus = [torch.cuda.get_device_properties(index) for index in range(min(ranks, count))]
    except RuntimeError as error:  # a driver may list a GPU on which CUDA can't start
        raise InfrastructureError(f"CUDA fails on {socket.gethostname()}: {error}") from error
    sharing = 1 if expects_gpus(config) else -(-ranks // count)
    oldest = min(gpus, key=lambda gpu: gpu.major)
    return Gpu(oldest.name, oldest.major, min(gpu.total_memory for gpu in gpus) // sharing)
