"""The gated delta rule in the Triton kernels of `flash-linear-attention`, which is optional.

Some of its versions refuse some GPUs or head sizes, and only in backward. So `fla_works` first
compares both passes with `delta_rule` on a small input.
"""

import functools
import importlib.util
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.kernels.attention import autograd_inside_an_operator
from runner.kernels.delta_rule import FORGET, delta_rule, empty_gradients

log = logging.getLogger(__name__)

TRIAL_TOKENS = 160  # a few chunks, the last of them partial
TOLERANCE = 0.05  # of the error's norm over the result's; bf16 explains about a tenth of this


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """The output of `delta_rule` from an empty state, for inputs in half precision."""
    call = _as_operator if torch.compiler.is_compiling() else _call
    output: Tensor = call(query, key, value, log_decay, beta)
    return output


@functools.cache
def fla_works(device: torch.device, heads: tuple[int, int], sizes: tuple[int, int]) -> bool:
    """Whether it is installed, and right for these `heads` and `sizes` of keys and of values."""
    if importlib.util.find_spec("fla") is None:
        return False
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(1, TRIAL_TOKENS, *shape, generator=generator, device="cpu").to(device)

    keys, values = zip(heads, sizes, strict=True)
    shapes = keys, keys, values, values[:1], values
    query, key, value, beta, grad = (random(*shape).bfloat16() for shape in shapes)
    log_decay = random(heads[1]).abs() / -16
    log_decay[:, TRIAL_TOKENS // 2] = FORGET
    inputs = query, key, value, log_decay, beta
    expected = _both_passes(lambda *inputs: delta_rule(*inputs)[0], inputs, grad)
    try:
        pairs = zip(_both_passes(_call, inputs, grad), expected, strict=True)
        error = torch.stack([(a - b).float().norm() / b.float().norm() for a, b in pairs]).max()
        problem = None if error < TOLERANCE else f"its results are off by {error:.0%}"
    except Exception as failure:  # Triton's errors have no common class
        problem = f"{type(failure).__name__}: {failure}"
    if problem:
        log.warning("the delta net does without flash-linear-attention (%s)", problem)
    return problem is None


def _call(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    gates = {"g": log_decay.clamp(min=FORGET), "beta": beta.float().sigmoid()}
    output: Tensor = kernel(query, key, value, **gates, use_qk_l2norm_in_kernel=True)[0]
    return output


def _both_passes(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    """The output, and then the gradient of each input."""
    with autograd_inside_an_operator():
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = function(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


@torch.library.custom_op("lockstep::fla_delta_rule", mutates_args=())
def _as_operator(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """A plain call would break the block's graph. The price is a second forward, in backward."""
    return _call(query, key, value, log_decay, beta).contiguous()


@torch.library.custom_op("lockstep::fla_delta_rule_backward", mutates_args=())
def _backward(grad: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    return [x.contiguous() for x in _both_passes(_call, inputs, grad)[1:]]


def _save_inputs(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


_as_operator.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))
_backward.register_fake(empty_gradients)
_as_operator.register_autograd(
    lambda ctx, grad: tuple(_backward(grad, list(ctx.saved_tensors))), setup_context=_save_inputs
)
