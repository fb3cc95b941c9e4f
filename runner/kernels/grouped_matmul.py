"""Linear layers for rows that are sorted by expert: one weight for each group of rows.

`ends`, in int32, has the row at which each group ends. On a GPU it selects the grouped matmul
kernel. On the host it selects a loop over the groups, which works for any device, dtype and size,
and in which a group's bits don't depend on the other groups.
"""

import itertools
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.kernels.matmul import compute_weight, matmul
from runner.kernels.reproducible import aligned, standalone

# What PyTorch's kernel takes. For other GPUs and dtypes it loops too, with a host sync each call.
COMPUTE_CAPABILITIES, ALIGNMENT, MAX_GROUPS = (9, 10), 8, 1023


def has_grouped_kernel(x: Tensor, weight: Tensor) -> bool:
    """Whether `ends` may stay on the device for `weight`, [groups, outputs, inputs]."""
    groups, outputs, inputs = weight.shape
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and torch.cuda.get_device_properties(x.device).major in COMPUTE_CAPABILITIES
        and outputs % ALIGNMENT == inputs % ALIGNMENT == 0
        and groups <= MAX_GROUPS
    )


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """`F.linear` with `weight[i]` and `bias[i]` on group i of the rows of `x`, in its dtype."""
    return cast(Tensor, _GroupedLinear.apply(x, weight, bias, ends))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
        matrices = compute_weight(weight)  # not a copy, so FSDP can free it until backward
        ctx.save_for_backward(x if weight.requires_grad else None, matrices, ends)
        return cast(Tensor, _grouped_matmul(x, matrices.mT, bias, ends))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, ends = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad_bias = None
        if for_bias:  # a bias is the weight of an input that is always 1
            grad_bias = _weight_gradients(grad, grad.new_ones(len(grad), ALIGNMENT), ends)[..., 0]
        return (
            _grouped_matmul(grad, matrices, None, ends) if for_x else None,
            _weight_gradients(grad, x, ends) if for_weight else None,
            grad_bias,
            None,
        )


@torch.library.custom_op("lockstep::grouped_matmul", mutates_args=())
def _grouped_matmul(x: Tensor, matrices: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """[rows, inputs] × [groups, inputs, outputs] + [groups, outputs]"""
    if not len(x):
        return x.new_empty(0, matrices.size(2))
    if ends.is_cuda:
        y = F.grouped_mm(x.contiguous(), _aligned(matrices.to(x.dtype)), offs=ends)
        if bias is not None:
            rows = torch.arange(len(x), dtype=ends.dtype, device=x.device)
            y += bias.to(x.dtype).index_select(0, torch.searchsorted(ends, rows, right=True))
        return y
    parts = [
        matmul(aligned(x[rows]), aligned(matrices[group]), None if bias is None else bias[group])
        for group, rows in _occupied_groups(ends)
    ]
    return torch.cat(parts).to(x.dtype)


@_grouped_matmul.register_fake
def _(x: Tensor, matrices: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.size(0), matrices.size(2))


@torch.library.custom_op("lockstep::grouped_weight_gradients", mutates_args=())
def _weight_gradients(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """`grad.T @ x` within each group: [groups, outputs, inputs]."""
    if ends.is_cuda and len(x):  # in just this layout, a group may have any number of rows
        gradients = F.grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends)
        # On some GPUs the kernel writes nothing for a group without rows (pytorch #172439).
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        return gradients.masked_fill_(is_empty[:, None, None], 0)
    gradients = grad.new_zeros(len(ends), grad.size(1), x.size(1))
    for group, rows in _occupied_groups(ends) if len(x) else ():
        gradients[group] = matmul(standalone(grad[rows].T), aligned(x[rows]))
    return gradients


@_weight_gradients.register_fake
def _(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return grad.new_empty(ends.size(0), grad.size(1), x.size(1))


def _occupied_groups(ends: Tensor) -> list[tuple[int, slice]]:
    bounds = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return [(group, slice(start, end)) for group, (start, end) in bounds if start < end]


def _aligned(matrices: Tensor) -> Tensor:
    """The kernel needs an address that is a multiple of 16, which a view of a bucket may lack."""
    return matrices.clone() if matrices.data_ptr() % 16 else matrices
