"""What a user's own code may import. `docs/own-model.md` and `docs/python.md` describe each name.

These names are public, and keep working. The rest of the package may change between versions.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from runner.config.model import ModelConfig
from runner.distributed.collectives import own_positions
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.errors import CommandError, InputError
from runner.models.attention import Attention
from runner.models.blocks import Block, Embedding, Head, Parts
from runner.models.mlp import Mlp
from runner.models.norms import LayerNorm, RMSNorm
from runner.models.rope import RotaryAttention
from runner.nn.batch import IGNORE, Batch
from runner.nn.dropout import Dropout
from runner.nn.layer import Layer
from runner.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from runner.nn.skips import Receive, Send
from runner.train.loop import Callback, Run
from runner.train.objectives.dpo import DPO
from runner.train.objectives.grpo import GRPO
from runner.train.objectives.log_probs import LogProbObjective as Objective

if TYPE_CHECKING:  # a model's file, which every rank imports, has no use for Hydra
    from runner.cli.from_python import Result
    from runner.job.loaded import Loaded

__all__ = [
    "DPO",
    "GRPO",
    "IGNORE",
    "Attention",
    "Batch",
    "Block",
    "Callback",
    "ColumnParallelLinear",
    "CommandError",
    "Dropout",
    "Embedding",
    "Head",
    "Initial",
    "InputError",
    "Layer",
    "LayerNorm",
    "Mesh",
    "Mlp",
    "ModelConfig",
    "Objective",
    "Parts",
    "RMSNorm",
    "Receive",
    "RotaryAttention",
    "RowParallelLinear",
    "Run",
    "Send",
    "VocabParallelEmbedding",
    "load",
    "own_positions",
    "parameter",
    "run",
]


def run(overrides: Sequence[str]) -> "Result":
    """Run a task, given the arguments of `python -m runner`. Bad input raises `InputError`."""
    from runner.cli.from_python import run_overrides

    return run_overrides(overrides)


def load(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], overrides: Sequence[str] = ()
) -> "Loaded":
    """Load a run, a checkpoint, or a Hugging Face folder or id into this process.

    A list of runs or checkpoints is averaged.
    `overrides` are those of the command line, such as `checkpoint.weights=ema`.
    """
    from runner.cli.from_python import request_to_load
    from runner.job.loaded import Loaded

    return Loaded(request_to_load(path, overrides))
