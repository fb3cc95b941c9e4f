"""Sequence parallelism under `train.exact`: each tp rank saves only its share of the tokens.

Outside a tensor-parallel region, a rank with a part of the sequence would sum a norm's gradient
over other tokens at each tp size, and give any matmul there other shapes. So every rank computes
whole sequences, as it does without sequence parallelism, and the bits can't change. The memory is
saved all the same:

    forward    of a tensor that is marked as replicated, autograd keeps this rank's tokens
    backward   they are all-gathered when that tensor is needed

The inputs of layers, of norms and of column-parallel layers are marked.
"""

from torch import Tensor

from runner.distributed.groups import Group
from runner.distributed.numerics import SavedTensor


def mark_replicated(x: Tensor) -> None:
    vars(x)["is_replicated"] = True


def save_own_tokens(x: Tensor, tp: Group) -> SavedTensor:
    """All ranks of `tp` decide alike, so nothing here may depend on an address."""
    # What comes back must have the same strides and alignment, by which kernels are chosen.
    is_like_new = x.is_contiguous() and x.storage_offset() == 0
    if "is_replicated" in vars(x) and is_like_new and x.numel() % tp.size == 0:
        own, shape = x.detach().view(tp.size, -1)[tp.rank].clone(), x.shape
        return SavedTensor(own, lambda: tp.all_gather_stacked(own).view(shape))
    return SavedTensor.whole(x)
