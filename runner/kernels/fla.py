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
TOLERANCE = 0.05  # of the error's norm over the result's: a dozen units of bf16's last place

Rule = Callable[..., tuple[Tensor, Tensor]]


def fla_delta_rule(*inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`delta_rule`, for queries, keys and values in half precision."""
    if torch.compiler.is_compiling() and state is None:
        output, last = _as_operator(list(inputs))
        return output, last
    return _call(*inputs, state=state)


@functools.cache
def fla_works(device: torch.device, heads: tuple[int, int], sizes: tuple[int, int]) -> bool:
    """Whether it is installed, and right for these `heads` and `sizes` of keys and of values."""
    if importlib.util.find_spec("fla") is None:
        return False
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=generator, device="cpu").to(device)

    keys, values = zip(heads, sizes, strict=True)
    shapes = keys, keys, values, values[:1], values
    query, key, value, beta, grad = (random(TRIAL_TOKENS, *shape).bfloat16() for shape in shapes)
    log_decay, state = random(TRIAL_TOKENS, heads[1]).abs() / -16, random(heads[1], *sizes)
    log_decay[:, TRIAL_TOKENS // 2] = FORGET
    arguments = (query, key, value, log_decay, beta), grad, state
    expected = _both_passes(delta_rule, *arguments)
    try:
        pairs = zip(_both_passes(_call, *arguments), expected, strict=True)
        error = torch.stack([(a - b).float().norm() / b.float().norm() for a, b in pairs]).max()
        problem = None if error < TOLERANCE else f"its results are off by {error:.0%}"
    except Exception as failure:  # Triton's errors have no common class
        problem = f"{type(failure).__name__}: {failure}"
    if problem:
        log.warning("the delta net does without flash-linear-attention (%s)", problem)
    return problem is None


def _call(*inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, beta = inputs
    output, last = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay.clamp(min=FORGET),
        beta=beta.float().sigmoid(),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, last.detach()


def _both_passes(
    rule: Rule, inputs: Sequence[Tensor], grad: Tensor, state: Tensor | None = None
) -> list[Tensor]:
    """The output, the last state, and then the gradient of each input."""
    with autograd_inside_an_operator():
        leaves = [x.detach().requires_grad_() for x in inputs]
        output, last = rule(*leaves, state=state)
        return [output.detach(), last, *torch.autograd.grad(output, leaves, grad)]


@torch.library.custom_op("lockstep::fla_delta_rule", mutates_args=())
def _as_operator(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A plain call would break the block's graph. The price is a second forward, in backward."""
    output, last = _call(*inputs)
    return output.contiguous(), last.contiguous()


@torch.library.custom_op("lockstep::fla_delta_rule_backward", mutates_args=())
def _backward(grad: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    return [x.contiguous() for x in _both_passes(_call, inputs, grad)[2:]]


def _empty_outputs(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    _, key, value, *_ = inputs
    last = len(value), value.size(2), key.size(3), value.size(3)
    return value.new_empty(value.shape), value.new_empty(last, dtype=torch.float32)


def _save_inputs(ctx: Any, inputs: Sequence[list[Tensor]], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.mark_non_differentiable(output[1])


_as_operator.register_fake(_empty_outputs)
_backward.register_fake(empty_gradients)
_as_operator.register_autograd(
    lambda ctx, grad, _: _backward(grad, list(ctx.saved_tensors)), setup_context=_save_inputs
)
