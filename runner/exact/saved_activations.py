"""Sequence parallelism under `train.exact`: each tp rank saves only its share of the tokens.

Outside a tensor-parallel region, a rank with a part of the sequence would sum a norm's gradient
over other tokens at each tp size, and give any matmul there other shapes. So every rank computes
whole sequences, as it does without sequence parallelism, and the bits can't change. The memory is
saved all the same:

    forward    of a tensor that is marked as replicated, autograd keeps this rank's tokens
    backward   they are all-gathered when that tensor is needed

The inputs of layers, of norms and of column-parallel layers are marked.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from runner.distributed.groups import Group
from runner.kernels.reproducible import standalone

Saved = Callable[[], Tensor]


def mark_replicated(x: Tensor) -> None:
    vars(x)["is_replicated"] = True


def saving_own_tokens(tp: Group) -> torch.autograd.graph.saved_tensors_hooks:
    """Enter it outside any recomputation, which has hooks of its own."""

    def pack(x: Tensor) -> Saved:
        # What comes back must have the same strides and alignment, by which kernels are chosen.
        if "is_replicated" in vars(x) and x.numel() % tp.size == 0 and standalone(x) is x:
            own, shape = x.detach().view(tp.size, -1)[tp.rank].clone(), x.shape
            return lambda: tp.all_gather_stacked(own).view(shape)
        return functools.partial(_unchanged, x.detach(), x._version)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved())


def _unchanged(x: Tensor, version: int) -> Tensor:
    """Autograd leaves out this check of its own for a tensor that a hook has saved."""
    if x._version != version:
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)}, which the backward pass needs, has been modified "
            "by an inplace operation"
        )
    return x
