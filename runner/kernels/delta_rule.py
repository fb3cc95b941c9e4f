"""The gated delta rule: a memory of keys and values that decays, and that each token corrects.

For one head, with unit queries and keys, and a state S of [key, value] features:

    S = exp(log_decay) * S
    u = sigmoid(beta) * (v - k @ S)     the update: a part of what S gets wrong about this key
    S = S + outer(k, u)
    output = q @ S / sqrt(key features)

`delta_rule` takes a chunk of tokens at a time (Yang et al. 2024, "Gated Delta Networks"). A chunk's
updates solve a triangular system, so only the states between chunks need a loop, and time and
memory are linear in the length. It computes in fp32, and never divides by a decay.

It is a custom operator, so `torch.compile` doesn't unroll that loop. Backward gets each chunk's
first state, updates and inverted system, and recomputes the rest.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPS = 1e-6  # added to the squared length of a query or a key
FORGET = -128.0  # a `log_decay` that clears the state: its exponential is 0 in fp32
# A smaller decay counts as 0. Its products would be subnormal, which many CPUs are slow with.
LEAST_LOG_DECAY = -40.0


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, like `value`, and the last state. No gradient passes through either state.

    query, key         [batch, sequence, key heads, key], of any length
    value              [batch, sequence, heads, value]; consecutive heads share a key head
    log_decay, beta    [batch, sequence, heads]; `beta` is a logit
    state              [batch, heads, key, value] in fp32, or None for zeros
    """
    output, states, *_ = _forward(query, key, value, log_decay, beta, state)
    return output, torch.unflatten(states[-1], 0, (len(value), -1))


def delta_step_(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """`delta_rule` for a sequence of one token, which updates `state` in place."""
    memory = state.mul_(log_decay.exp().view(len(state), -1, 1, 1)).flatten(0, 1)
    both = torch.stack([query, key]).float()
    both = (both * _inverse_lengths(both)).repeat_interleave(value.size(2) // key.size(2), -2)
    query, key = both.view(2, len(memory), 1, -1)
    # Autocast leaves alone the matmuls that work in place.
    update = value.reshape(len(memory), 1, -1).to(torch.float32, copy=True)
    update.baddbmm_(key, memory, alpha=-1).mul_(beta.float().sigmoid().reshape(-1, 1, 1))
    memory.addcmul_(key.mT, update)
    output = update.baddbmm_(query, memory, beta=0, alpha=key.size(-1) ** -0.5)
    return output.view(value.shape).to(value.dtype)


def chunk_length(key: Tensor) -> int:
    """Work within chunks grows with this, and the loop's launches and saved states shrink."""
    if not key.is_cpu:
        return 64
    return 16 if key.size(-1) <= 32 else 32 if key.size(-1) <= 64 else 64


class _Chunks:
    """What both passes derive from the inputs, as [chunks, batch × heads, tokens, ...] in fp32.

    The last chunk is padded with tokens that have no key and no decay, and so change nothing.
    """

    def __init__(self, query: Tensor, key: Tensor, log_decay: Tensor, beta: Tensor) -> None:
        self.batch, self.length, self.heads = beta.shape
        self.tokens = chunk_length(key)
        self.query, self.query_factor = self._unit(query)
        self.key, self.key_factor = self._unit(key)
        self.beta = self.cut(beta[..., None]).sigmoid_()
        # In fp32, one strong decay would cost the sums after it their precision.
        sums = self.cut(log_decay[..., None]).clamp_(min=FORGET).cumsum(-2, dtype=torch.float64)
        lower = self.key.new_ones(self.tokens, self.tokens).tril_()
        self.between = _decay(sums - sums.mT).mul_(lower)  # [to a token, from a token]
        self.from_start, self.to_end = _decay(sums), self.between[..., -1, :, None]
        self.across = self.from_start[..., -1:, :]
        # The keys as they read the chunk's first state, and as they write its last.
        self.reading, self.writing = (
            self.key * (self.beta * self.from_start),
            self.key * self.to_end,
        )
        self.overlaps = (self.key @ self.key.mT).mul_(self.beta)
        self.scores = (self.query @ self.key.mT).mul_(self.between)

    def cut(self, x: Tensor) -> Tensor:
        """A copy of [batch, sequence, heads or key heads, features], in chunks."""
        if padding := -self.length % self.tokens:
            x = F.pad(x, (0, 0, 0, 0, 0, padding))
        x = x.unflatten(1, (-1, self.tokens)).permute(1, 0, 3, 2, 4)[:, :, :, None]
        x = x.expand(-1, -1, -1, self.heads // x.size(2), -1, -1)
        return x.new_empty(x.shape, dtype=torch.float32).copy_(x).flatten(1, 3)

    def joined(self, x: Tensor, like: Tensor) -> Tensor:
        """The reverse of `cut`. The heads that share a key head are summed."""
        x = x.unflatten(1, (self.batch, like.size(2), -1))
        x = (x.sum(3) if x.size(3) > 1 else x[:, :, :, 0]).permute(1, 0, 3, 2, 4)
        whole = like.new_empty(x.shape).copy_(x).flatten(1, 2)
        if whole.size(1) > self.length:
            whole = like.new_empty(*like.shape[:3], x.size(-1)).copy_(whole[:, : self.length])
        return whole.view(like.shape)

    def _unit(self, x: Tensor) -> tuple[Tensor, Tensor]:
        factor = _inverse_lengths(x := self.cut(x))
        return x.mul_(factor), factor


@torch.library.custom_op("lockstep::delta_rule", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the states before and after all chunks, the updates and the inverted systems."""
    with torch.autocast(value.device.type, enabled=False):
        chunks = _Chunks(query, key, log_decay, beta)
        # Decays scale the system's rows and columns inversely, so they can be applied afterwards.
        inverses = _inverse_of_unit_lower(chunks.overlaps).mul_(chunks.between)
        errors = chunks.cut(value).mul_(chunks.beta)
        updates = torch.empty_like(errors)
        states = errors.new_empty(len(errors) + 1, errors.size(1), key.size(-1), value.size(-1))
        states[0] = 0 if state is None else state.flatten(0, 1)
        steps = chunks.reading, chunks.writing.mT, chunks.across, inverses, errors, updates
        for reading, writing, across, inverse, error, update, before, after in zip(
            *steps, states[:-1], states[1:], strict=True
        ):
            torch.bmm(inverse, error.baddbmm_(reading, before, alpha=-1), out=update)
            torch.mul(before, across, out=after).baddbmm_(writing, update)
        scale = key.size(-1) ** -0.5
        output = torch.matmul(chunks.query, states[:-1], out=errors).mul_(chunks.from_start * scale)
        _add_product_(output, chunks.scores, updates, scale)
        return chunks.joined(output, value), states, updates, inverses


@torch.library.custom_op("lockstep::delta_rule_backward", mutates_args=())
def _backward(grad: Tensor, inputs: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
    """The gradients of the five `inputs`. `d_x` is that of `x`."""
    (query, key, _, log_decay, beta), (states, updates, inverses) = inputs, saved
    with torch.autocast(grad.device.type, enabled=False):
        chunks = _Chunks(query, key, log_decay, beta)
        d_output = chunks.cut(grad).mul_(key.size(-1) ** -0.5)
        d_errors, d_after, d_across = _back_through_states(chunks, d_output, states, inverses)

        # Through what each token reads from the chunk's first state, and writes to its last.
        d_query = (d_output @ states[:-1].mT).mul_(chunks.from_start)
        d_reading = (d_errors @ states[:-1].mT).mul_(-chunks.beta * chunks.from_start)
        d_writing = (updates @ d_after.mT).mul_(chunks.to_end)
        d_from_start = _dot(chunks.query, d_query) + _dot(chunks.key, d_reading)
        d_to_end = _dot(chunks.key, d_writing)

        # Through the pairs of tokens in a chunk.
        d_scores, d_system = d_output @ updates.mT, d_errors @ updates.mT
        d_beta = _diagonal(d_system)[..., None] * (1 - chunks.beta)
        _diagonal(d_system.mul_(chunks.between)).zero_()
        d_between = (d_scores * chunks.scores).addcmul_(d_system, chunks.overlaps, value=-1)
        d_scores, d_system = d_scores.mul_(chunks.between), d_system.mul_(chunks.beta)
        _add_product_(d_query, d_scores, chunks.key)
        d_key = _add_product_(d_reading.add_(d_writing), d_scores.mT, chunks.query)
        _add_product_(d_key, d_system + d_system.mT, chunks.key, -1)

        # Those of the decays are by their logarithms. A token's is part of each span that has it.
        _diagonal(d_between).zero_()
        d_sums = (d_between.sum(-1) - d_between.sum(-2))[..., None] + d_from_start
        d_log_decay = d_sums.flip(-2).cumsum(-2).flip(-2) + d_across
        d_log_decay[..., 1:, :] += d_to_end[..., :-1, :].cumsum(-2)

        grads = (
            _through_unit_(d_query, chunks.query, chunks.query_factor),
            _through_unit_(d_key, chunks.key, chunks.key_factor),
            d_errors.mul_(chunks.beta),
            d_log_decay,
            d_beta,
        )
        joined = [chunks.joined(own, like) for own, like in zip(grads, inputs, strict=True)]
        joined[3].masked_fill_(log_decay < LEAST_LOG_DECAY, 0)  # where only rounding is left
        return joined


def _back_through_states(
    chunks: _Chunks, d_output: Tensor, states: Tensor, inverses: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The loop, backwards. It gives the gradients of the systems' right sides, of the state after
    each chunk, and of the logarithm of the decay across each chunk."""
    d_updates, d_states = chunks.scores.mT @ d_output, torch.empty_like(states)
    d_errors = torch.empty_like(d_updates)
    torch.matmul((chunks.query * chunks.from_start).mT, d_output, out=d_states[:-1])
    d_states[-1] = 0
    steps = chunks.reading.mT, chunks.writing, chunks.across, inverses.mT, d_errors, d_updates
    for reading, writing, across, inverse, d_error, d_update, d_before, d_after in reversed(
        list(zip(*steps, d_states[:-1], d_states[1:], strict=True))
    ):
        torch.bmm(inverse, d_update.baddbmm_(writing, d_after), out=d_error)
        d_before.addcmul_(d_after, across).baddbmm_(reading, d_error, alpha=-1)
    d_across = states[:-1].flatten(2)[:, :, None] @ d_states[1:].flatten(2)[:, :, None].mT
    return d_errors, d_states[1:], d_across * chunks.across


@_forward.register_fake
def _empty_outputs(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, ...]:
    (batch, length, heads, width), tokens = value.shape, chunk_length(key)
    count, rows = (length + tokens - 1) // tokens, batch * heads
    shapes = (
        (count + 1, rows, key.size(-1), width),
        (count, rows, tokens, width),
        (count, rows, tokens, tokens),
    )
    return value.new_empty(value.shape), *(value.new_empty(s, dtype=torch.float32) for s in shapes)


@_backward.register_fake
def empty_gradients(grad: Tensor, inputs: list[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save_for_backward(ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    return *_backward(grad, saved[:5], saved[5:]), None


_forward.register_autograd(_differentiate, setup_context=_save_for_backward)


def _inverse_of_unit_lower(matrices: Tensor) -> Tensor:
    """Only what is below their diagonals is read. LAPACK takes the transposes without a copy."""
    identity = torch.eye(matrices.size(-1), device=matrices.device)
    transposed: Tensor = torch.linalg.solve_triangular(
        matrices.mT, identity, upper=True, unitriangular=True
    )
    return transposed.mT.contiguous()


def _decay(logarithms: Tensor) -> Tensor:
    decays = logarithms.float().clamp_(LEAST_LOG_DECAY - 1, 0).exp_()
    return torch.threshold_(decays, math.exp(LEAST_LOG_DECAY), 0.0)


def _inverse_lengths(x: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return lengths.square_().add_(NORM_EPS).rsqrt_()


def _through_unit_(grad: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
    """The gradient of vectors, from that of their `unit` vectors, which are `factor` times them."""
    return grad.addcmul_(unit, _dot(unit, grad), value=-1).mul_(factor)


def _add_product_(total: Tensor, left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1), alpha=factor)
    return total


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)
