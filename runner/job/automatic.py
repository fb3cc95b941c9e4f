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
from runner.config.batches import GPU_MICRO_BATCH_TOKENS
from runner.config.memory import bytes_per_weight
from runner.config.plan import USABLE_MEMORY
from runner.config.schema import Config
from runner.config.timeline import Progress, Timeline
from runner.config.training import AUTOMATIC
from runner.distributed.placement import placement_of
from runner.errors import GpuError
from runner.kernels.matmul import DTYPES
from runner.launch.rank_info import rank_info_from_environment
from runner.launch.ranks import agreed
from runner.launch.rendezvous import expects_gpus
from runner.models.describe import declared_tensors
from runner.resolve.teacher import teacher_of
from runner.train.callbacks.speed import peak_tflops_of
from runner.transforms import all_transforms

log = logging.getLogger(__name__)

AMPERE = 8  # the first compute capability with bf16, and the first that Triton supports
# We expect compiling to take up to 20 s and to save a third of the time, which repays a minute.
SHORTEST_COMPILED_RUN_S = 60
# For estimating an eager run's time. A GPU whose peak isn't known is taken as a workstation's.
EAGER_MFU, UNKNOWN_PEAK_TFLOPS = 0.3, 150
EAGER_HOST_S = 1e-3  # to launch a block's forward and backward pass
# A block's forward and backward pass: 5 ms on an H100, several times what the host needs for it.
BLOCK_FLOPS = 2.5e12
MAX_MICRO_BATCH_TOKENS = 1 << 16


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
    if not config.purpose.runs_model:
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
    return _replace_auto(config, precision, compiles=on_gpus and config.train.may_compile)


def _replace_auto(config: Config, precision: str, *, compiles: bool) -> Config:
    choices, values = zip(AUTOMATIC, (precision, compiles), strict=True), keys.values(config)
    return keys.replace(config, {key: choice for key, choice in choices if values[key] == "auto"})


def _choices(config: Config, gpu: Gpu | None) -> Iterator[Choice]:
    """Each depends on those before it."""
    trains, train = config.purpose.optimizes, config.train
    if config.precision.name == "auto":
        yield (choice := Choice("precision.name", *_precision(config, gpu)))
        config = keys.replace(config, {choice.key: choice.value})
    model = config.model  # we don't know the memory of a user's layers, or of `transformers`'
    is_users = model.own_code or model.loss or not model.family.built_of_our_parts
    if gpu and trains and not train.fixes_micro_batch and not is_users:
        reason = f"that suits the model and {gpu.memory / 2**30:.0f} GiB of memory"
        tokens = _gpu_micro_batch_tokens(config, gpu.memory)
        yield (choice := Choice("train.micro_batch_tokens", tokens, reason))
        config = keys.replace(config, {choice.key: choice.value})
    if train.compile == "auto":
        compiles, reason = _compiles(config, gpu) if trains else (False, "")
        yield Choice("train.compile", compiles, reason)


def _precision(config: Config, gpu: Gpu | None) -> tuple[str, str]:
    if gpu is None:
        return "fp32", ""
    if config.precision.tf32:
        return "fp32", "precision.tf32 is for fp32 matmuls"
    if gpu.capability < AMPERE:
        return "fp32", f"{gpu.name} has no bf16; precision=fp16 is faster"
    return "bf16", f"{gpu.name} has it"


def _compiles(config: Config, gpu: Gpu | None) -> tuple[bool, str]:
    if gpu is None:
        return False, ""
    if not config.train.may_compile:
        return False, "the compiler picks kernels by timing them, so a run might not repeat"
    if not config.model.family.built_of_our_parts:
        return False, "not every class of transformers compiles"
    if gpu.capability < AMPERE:
        return False, f"Triton doesn't support {gpu.name}"
    if _eager_seconds(config, gpu) < SHORTEST_COMPILED_RUN_S:
        return False, "the run is too short to repay it"
    if missing := _missing_for_triton():
        return False, f"this machine lacks {missing}; with that, steps would be faster"
    return True, "the run is long enough to repay it"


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
        raise GpuError(f"CUDA fails on {socket.gethostname()}: {error}") from error
    sharing = 1 if expects_gpus(config) else -(-ranks // count)
    oldest = min(gpus, key=lambda gpu: gpu.major)
    return Gpu(oldest.name, oldest.major, min(gpu.total_memory for gpu in gpus) // sharing)


def _gpu_micro_batch_tokens(config: Config, memory: int) -> int:
    """A power of two: enough to keep the GPU busy, if those fit in a rank's `memory` bytes.

    Launching a block's kernels takes the host the same time at any size, so a narrow model needs
    more tokens than a wide one. The bytes here are rough, and so leave half of the spare memory
    unused. `task=plan` traces the real layers instead.
    """
    block_flops_per_token = flops_per_token(config) / config.model.blocks / config.parallel.tp
    wanted = min(
        max(BLOCK_FLOPS / block_flops_per_token, GPU_MICRO_BATCH_TOKENS), MAX_MICRO_BATCH_TOKENS
    )
    spare = USABLE_MEMORY * memory - state_bytes(config)
    fitting = spare / 2 / activation_bytes_per_token(config)
    return 1 << (max(1, int(min(wanted, fitting))).bit_length() - 1)


def state_bytes(config: Config) -> float:
    """A rank's weights, gradients, Adam's moments and EMA, and its part of a teacher."""
    teacher = teacher_of(config)
    total = state_bytes(teacher) if teacher else 0.0
    for tensor in declared_tensors(config, all_transforms()).values():
        placement = placement_of(tensor)
        frozen = placement.frozen_base or not config.purpose.optimizes
        each = bytes_per_weight(config, expert=placement.expert, frozen=frozen, moments=2)
        total += tensor.numel() * each
    return total


def activation_bytes_per_token(config: Config) -> float:
    """Of all blocks, since the first of pp stages holds pp micro-batches at once."""
    model, moe, layout = config.model, config.model.moe, config.parallel
    experts = moe.top_k + moe.shared_experts if moe.experts else 0
    # The features that a block saves for backward, outside a tensor-parallel region and inside it.
    outside = (5 + 2 * experts) * model.hidden
    inside = 5 * model.heads * model.head_width
    inside += (4 if model.gated else 2) * max(model.mlp_width, experts * model.expert_width)
    if model.family.biased_scores:
        inside += 2 * model.heads * config.data.seq_len
    block = outside / (layout.tp if layout.sequence_parallel else 1) + inside / layout.tp
    kept = model.hidden if config.train.recompute is True else block
    working = 2 * block  # in the backward pass of one block
    return DTYPES[config.precision.name].itemsize * (model.blocks * kept + working)
