"""Matmuls on a CPU: choosing between MKL and oneDNN, and half precision without native support.

No other module knows about CPU kernels.
"""

import functools
import os
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.kernels.threads import SHORTEST_SIDE, all_threads, threads_by_trial

# oneDNN takes some 20 µs to start a matmul, which outweighs its gain on smaller ones.
ONEDNN_MIN_MULTIPLICATIONS = 1 << 21
PACK_MIN_ELEMENTS, PACK_FOR_ROWS = 1 << 16, 8
CACHED_KERNELS = 16  # enough for the matmuls of one prefill and one decode step


def limit_kernel_caches(kernels: int = CACHED_KERNELS) -> None:
    """For a process whose shapes keep changing. It must be called before the first matmul.

    oneDNN and PyTorch's wrapper of it each keep the kernels of 1,024 shapes, at 0.5 MiB apiece.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(kernels))


def matmul(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`rows @ matrix + bias`, all in one dtype. `matrix` may be a transposed view."""
    with threads_by_trial(_trial_of_matmul, rows, matrix, bias):
        return _matmul(rows, matrix, bias)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`, perhaps as a transposed view. It is in fp32 unless oneDNN rounds it."""
    if not _suits_onednn(grad.dtype, grad.numel() * x.size(1)):
        return matmul(grad.T.float(), x.float(), None)
    # oneDNN wants its left side row by row, so copy whichever way moves fewer elements.
    is_cheaper = grad.numel() <= x.numel() + grad.size(1) * x.size(1)
    if grad.T.is_contiguous() or (is_cheaper and not x.T.is_contiguous()):
        return matmul(grad.T.contiguous(), x, None)
    return matmul(x.T.contiguous(), grad, None).T


def shared_operand(x: Tensor) -> Tensor:
    """One side of several `weight_gradient`s, in the order into which each would copy it."""
    uses_onednn = x.is_cpu and _suits_onednn(x.dtype, ONEDNN_MIN_MULTIPLICATIONS)
    return x.flatten(0, -2).T.contiguous().T if uses_onednn else x


def add_weight_gradient_(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """`total += weight_gradient(grad, x)`, which MKL does in place."""
    if _suits_onednn(grad.dtype, grad.numel() * x.size(1)):
        with all_threads():
            total.add_(weight_gradient(grad, x))
        return
    operands = total, grad.T.to(total.dtype), x.to(total.dtype)
    with threads_by_trial(_trial_of_addmm, *operands):
        Tensor.addmm_(*operands)


def weighted_sums(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values` in the latter's dtype, for [rows, heads, a few, n] and the first n
    positions of a contiguous [rows, heads, positions, width].

    An embedding's kernel does the same in half the time, where MKL is slow or would need a copy.
    """
    if values.dtype == torch.float32 and not _mkl_is_slow():
        return weights @ values
    rows, heads, few, count = weights.shape
    width, positions = values.size(3), values.stride(1) // values.size(3)
    table = values.as_strided((rows * heads * positions, width), (width, 1))
    indices, offsets = _bags(rows * heads, few, count, positions)
    factors = weights.to(values.dtype).flatten()
    sums = F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=factors)
    return sums.view(rows, heads, few, width)


@functools.lru_cache(maxsize=2)  # a step's layers all ask the same, or the same for their window
def _bags(heads: int, few: int, count: int, positions: int) -> tuple[Tensor, Tensor]:
    indices = torch.arange(heads)[:, None, None] * positions + torch.arange(count)
    return indices.expand(-1, few, -1).flatten(), torch.arange(heads * few) * count


def pack(weight: Tensor, dtype: torch.dtype) -> None:
    """Give `packed_linear` a copy, in oneDNN's blocked layout, of a weight that stays as it is.

    Otherwise each matmul rearranges the weight, which for a few rows is most of the work.
    """
    if gains_by_packing(weight):
        vars(weight)["packed"] = packed_copy(weight, dtype)


def unpack(weight: Tensor) -> None:
    vars(weight).pop("packed", None)


def gains_by_packing(weight: Tensor) -> bool:
    is_large = weight.numel() >= PACK_MIN_ELEMENTS
    return weight.is_cpu and is_large and torch.backends.mkldnn.is_available()


def packed_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` rounded to `dtype`, for `multiply_packed`."""
    kernel = dtype if dtype == torch.bfloat16 and _has_bf16() else torch.float32
    rounded = weight.detach().to(dtype).to(kernel)
    return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight(rounded, PACK_FOR_ROWS))


def is_packed(weight: Tensor) -> bool:
    return hasattr(weight, "packed")


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear` in the dtype of `x`, if `weight` was packed."""
    if (packed := vars(weight).get("packed")) is None or not x.numel():
        return None
    if x.numel() == x.size(-1) and x.dtype == weight.dtype == torch.float32:
        # One row reads each weight once, which is faster from the plain layout. MKL does that well
        # on Intel's CPUs, but with only one thread on AMD's.
        return _onednn_linear(x, weight, bias) if _is_amd() else F.linear(x, weight, bias)
    return multiply_packed(x, packed, bias)


def multiply_packed(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in the dtype of `x`, which isn't empty, with a `packed_copy`."""
    rounded = None if bias is None else bias.to(x.dtype).to(packed.dtype)
    return _onednn_linear(x.to(packed.dtype), packed, rounded).to(x.dtype)


def _matmul(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    dtype, multiplications = rows.dtype, rows.size(0) * matrix.numel()
    if dtype.itemsize == 2 and not _has_kernel(dtype, multiplications):  # fp32 is 30 times faster
        rows, matrix, bias = rows.float(), matrix.float(), None if bias is None else bias.float()
    if _suits_onednn(rows.dtype, multiplications):
        # With gaps between its rows, as in a slice of columns, oneDNN is hundreds of times slower.
        weight = matrix.T if matrix.T.is_contiguous() else matrix.contiguous().T
        return _onednn_linear(rows, weight, bias).to(dtype)
    return (rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)).to(dtype)


@torch.no_grad()
def _trial_of_matmul(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Rounding a result to half precision would hide the order of its sum. So the terms are made to
    cancel in pairs, which leaves only the error that the order decides."""
    if min(len(rows), matrix.size(1)) < SHORTEST_SIDE:
        return []
    order = torch.randperm(len(matrix), generator=torch.Generator().manual_seed(0))
    first, second, odd = order.tensor_split([len(order) // 2, len(order) // 2 * 2])
    rows[:, second], matrix[second], matrix[odd] = rows[:, first], -matrix[first], 0
    return [_matmul(rows, matrix, None if bias is None else bias.mul_(2**-20))]


@torch.no_grad()
def _trial_of_addmm(total: Tensor, left: Tensor, right: Tensor) -> list[Tensor]:
    return [total.addmm_(left, right)] if min(total.shape) >= SHORTEST_SIDE else []


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # the kernel ignores its stride
    # Private, and the only way to oneDNN's matmuls that takes plain tensors.
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


def _has_kernel(half: torch.dtype, multiplications: int) -> bool:
    return half == torch.bfloat16 and _has_bf16() and _suits_onednn(half, multiplications)


def _suits_onednn(dtype: torch.dtype, multiplications: int) -> bool:
    if multiplications < ONEDNN_MIN_MULTIPLICATIONS or dtype == torch.float64:
        return False
    return _mkl_is_slow() or (dtype == torch.bfloat16 and _has_bf16())


@functools.cache
def _mkl_is_slow() -> bool:
    """MKL, PyTorch's default, leaves the AVX-512 of AMD's CPUs unused: half of their speed."""
    return bool(_cpu().get("avx512_f")) and _is_amd()


@functools.cache
def _is_amd() -> bool:
    return "AMD" in _cpu().get("cpu_name", "")


@functools.cache
def _has_bf16() -> bool:
    return bool(_cpu().get("avx512_bf16") or _cpu().get("amx_bf16"))


def _cpu() -> dict[str, Any]:
    known = torch.backends.mkldnn.is_available() and hasattr(torch.cpu, "get_capabilities")
    return dict(torch.cpu.get_capabilities()) if known else {}
