"""Checks of single kernels, for faults that a run's loss and norms would hide."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.gpu.comparisons import TOLERANCES, within
from benchmarks.gpu.workers import Result
from runner.kernels.attention import attend
from runner.kernels.grouped_matmul import grouped_linear, has_grouped_kernel
from runner.kernels.matmul import DTYPES

DROPOUT = 0.1  # far from any multiple of 1/16, to which some of cuDNN's kernels round the rate
ROWS_OF_EXPERTS = (0, 40, 0, 0, 17, 1, 0)


def drops_attention_at_its_rate(precision: str, masked: bool, folder: Path) -> Result:
    """With equal scores and one-hot values, attention's output is its dropout mask."""
    size = 64
    shape, like = (32, 8, size, size), {"device": "cuda:0", "dtype": DTYPES[precision]}
    query, value = torch.zeros(shape, **like), torch.eye(size, **like).expand(shape).contiguous()
    mask = torch.ones(1, 1, size, size, dtype=torch.bool, device=query.device) if masked else None
    mixed = attend(query.requires_grad_(), query, value, mask, DROPOUT, causal=False, scale=1.0)
    rate = (mixed == 0).float().mean().item()
    # Flash attention draws one byte for each weight. Five standard deviations are added for chance.
    allowed = 1 / 256 + 5 * math.sqrt(DROPOUT * (1 - DROPOUT) / mixed.numel())
    return within(abs(rate - DROPOUT), allowed) | {"rate": rate}


def idle_experts_get_no_gradient(folder: Path) -> Result:
    """A kernel that skips an empty group leaves that expert's gradient as it was allocated."""
    torch.manual_seed(0)
    experts, rows, width = len(ROWS_OF_EXPERTS), sum(ROWS_OF_EXPERTS), 64
    x, grad = torch.randn(2, rows, width).bfloat16()
    inputs = x, torch.randn(experts, width, width), torch.randn(experts, width)
    on_gpu, grad_on_gpu = [tensor.cuda().requires_grad_() for tensor in inputs], grad.cuda()
    ends = torch.tensor(ROWS_OF_EXPERTS).cumsum(0, dtype=torch.int32)
    y = grouped_linear(*on_gpu, ends.cuda() if has_grouped_kernel(*on_gpu[:2]) else ends)
    _fill_free_memory_with_nan()
    found = [tensor.cpu() for tensor in (y, *torch.autograd.grad(y, on_gpu, grad_on_gpu))]

    x, weight, bias = exact = [tensor.double().requires_grad_() for tensor in inputs]
    y = torch.cat(list(map(F.linear, x.split(ROWS_OF_EXPERTS), weight, bias)))
    expected = y, *torch.autograd.grad(y, exact, grad.double())
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return within(torch.stack(errors).max().item(), TOLERANCES["bf16"])


def _fill_free_memory_with_nan() -> None:
    """The caching allocator hands these blocks out next. Fresh memory would tend to be zeros."""
    blocks = [torch.empty(256, device="cuda", dtype=torch.bfloat16) for _ in range(8192)]
    for block in blocks:
        block.fill_(math.nan)
