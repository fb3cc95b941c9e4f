"""Attention with dropout from a given seed, for compiled code, which can't seed a generator itself.

Causal attention in half precision on a GPU is flash attention. Any other is a custom operator that
draws the masks that eager mode would, and whose backward repeats its forward.
"""

from typing import Any

import torch
from torch import Tensor

from runner.kernels.attention import attend, autograd_inside_an_operator, repeatable, suits_flash
from runner.kernels.document_attention import attend_within_documents
from runner.kernels.host import fake_handle, new_handle, value_of


def attend_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    seed: Tensor,
    *,
    causal: bool,
    scale: float,
) -> Tensor:
    """`attend`, with a handle of the dropout's `seed`."""
    if causal and query.size(2) == key.size(2) and value.is_cuda and suits_flash(value):
        return attend_within_documents(query, key, value, None, dropout, seed, scale=scale)
    given = (query, key, value) if mask is None else (query, key, value, mask)
    inputs = [x.to(value.dtype) if x.is_floating_point() else x for x in given]
    output: Tensor = _forward(inputs, seed, dropout, causal, scale)[0]
    return output


def _attend(
    inputs: list[Tensor], seed: Tensor, dropout: float, causal: bool, scale: float
) -> Tensor:
    """`inputs` are the query, the key, the value and any mask. A CPU computes in fp32."""
    query, key, value, *mask = (
        x.float() if x.is_cpu and x.is_floating_point() else x for x in inputs
    )
    with repeatable(value_of(seed), query.device):
        mixed = attend(
            query, key, value, next(iter(mask), None), dropout, causal=causal, scale=scale
        )
    return mixed.to(inputs[0].dtype)


def _by_token(x: Tensor) -> Tensor:
    """With a token's heads together in memory, as the kernels write them and linear layers read."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


@torch.library.custom_op("lockstep::dropout_attention", mutates_args=())
def _forward(
    inputs: list[Tensor], seed: Tensor, dropout: float, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and a copy of the seed for backward, which must not draw it again."""
    output = _attend(inputs, seed, dropout, causal, scale)
    return _by_token(output), new_handle(value_of(seed), seed.device)


@_forward.register_fake
def _(inputs: list[Tensor], seed: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _by_token(inputs[0].new_empty(inputs[0].shape)), fake_handle(seed.device)


@torch.library.custom_op("lockstep::dropout_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    inputs: list[Tensor],
    learning: int,
    seed: Tensor,
    dropout: float,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    """The gradients of the first `learning` of `inputs`."""
    with autograd_inside_an_operator():
        leaves = [x.detach().requires_grad_(i < learning) for i, x in enumerate(inputs)]
        output = _attend(leaves, seed, dropout, causal, scale)
        return list(map(_by_token, torch.autograd.grad(output, leaves[:learning], grad)))


@_backward.register_fake
def _(grad: Tensor, inputs: list[Tensor], learning: int, *_: object) -> list[Tensor]:
    return [_by_token(x.new_empty(x.shape)) for x in inputs[:learning]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, _, *ctx.options = inputs
    ctx.learning = len(tensors) if tensors[-1].requires_grad else 3  # T5's mask has a gradient
    ctx.save_for_backward(output[1], *tensors)


def _differentiate(ctx: Any, grad: Tensor, _: object) -> tuple[object, ...]:
    seed, *inputs = ctx.saved_tensors
    grads = _backward(grad, inputs, ctx.learning, seed, *ctx.options)
    return [*grads, None][: len(inputs)], None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
