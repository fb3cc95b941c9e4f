"""Setting up `torch.compile` for a model, and doing without it where shapes vary."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from runner.errors import RunError
from runner.kernels.attention import without_cudnn

# The packages that define custom operators.
OPERATOR_FOLDERS = [
    Path(__file__).parents[1] / name for name in ("kernels", "distributed", "nn", "exact")
]
MOST_GRAPHS = 32  # of all blocks together; any further variant runs in eager mode


def prepare_compiler() -> None:
    """Call it before a model's layers are compiled."""
    # An earlier run in this process, as in a sweep, would use up the limit on recompilations, and
    # make dynamic each size in which the two models differ.
    torch.compiler.reset()
    # Each kind of layer has a graph for training and one for validation, in each phase of the run.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)
    # Equal layers share a graph, so by default a hook on only one of them would be ignored.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    # Backward runs without autocast. Traced with it, a router's fp32 matmul would be rounded.
    torch._functorch.config.backward_pass_autocast = "off"
    # The cache on disk knows a custom operator only by its name, but stores its traced backward.
    sources = sorted(path for folder in OPERATOR_FOLDERS for path in folder.rglob("*.py"))
    tag = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default, of which Triton 3.9 warns


@contextlib.contextmanager
def varying_shapes() -> Iterator[None]:
    """For decoding and scoring, where each new shape would be compiled, and planned by cuDNN."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_cudnn())
        if "torch._dynamo" in sys.modules:  # else nothing is compiled, and its import is slow
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def explaining_compiler_failures() -> Iterator[None]:
    """The user may never have asked for the compiler, so say how to do without it."""
    try:
        yield
    except RuntimeError as error:
        errors = sys.modules.get("torch._dynamo.exc")
        if errors is None or not isinstance(error, errors.TorchDynamoException):
            raise
        cause = str(error).strip().partition("\n\n")[0]
        raise RunError(
            f"torch.compile failed; train.compile=false does without it. {cause}"
        ) from error


def hook_count(layer: nn.Module) -> int:
    return sum(
        len(m._forward_pre_hooks)
        + len(m._forward_hooks)
        + len(m._backward_pre_hooks)
        + len(m._backward_hooks)
        for m in layer.modules()
    )
