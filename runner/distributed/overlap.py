"""Overlapping a stage's data-parallel collectives with compute, layer by layer.

    forward, in layer i    the weights of layer i + 1 are being all-gathered
    backward, in layer i   those of layer i - 1 are, and the gradients of i + 1 are being reduced

The stage calls `before_layer` and `after_layer`. The latter puts a mark on the layer's outputs, by
which the backward pass reports that it has reached the layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.distributed.buckets import Bucket, FsdpBucket


class StageBuckets:
    """Weights are prefetched one layer ahead. A bucket is reduced when its backward is done.

    Every rank starts the same collectives in the same order, whichever parameters it used.
    """

    def __init__(self, buckets: Sequence[Bucket], layers: int) -> None:
        self.buckets = buckets
        self._used_by: list[list[Bucket]] = [[] for _ in range(layers + 1)]  # [-1] stays empty
        for bucket in buckets:
            for layer in bucket.layout.layers:
                self._used_by[layer].append(bucket)
        learning = (b.layout.layers.start for b in buckets if b.parameters[0].requires_grad)
        self._first_trainable = min(learning, default=layers)
        self._backward_at: int | None = None  # the layer that the running backward pass is in
        self._last = False
        self._reducing: list[Bucket] = []  # under FSDP, those that still hold whole gradients

    def before_layer(self, layer: int, following: int) -> None:
        for bucket in (*self._used_by[layer], *self._used_by[following]):
            bucket.start_gather()
        for bucket in self._used_by[layer]:
            bucket.wait_for_weights()

    def after_layer(self, layer: int, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Returns `outputs`, marked so that the backward pass reports when it reaches the layer."""
        for bucket in self._used_by[layer]:
            if bucket.layout.layers[-1] == layer:
                bucket.release_weights()
        self._finish_reductions()
        if not (learning := [i for i, x in enumerate(outputs) if x.requires_grad]):
            return outputs
        notify = functools.partial(self._backward_reaches, layer)
        marked = dict(
            zip(learning, _Mark.apply(notify, *(outputs[i] for i in learning)), strict=True)
        )
        return tuple(marked.get(i, x) for i, x in enumerate(outputs))

    @contextlib.contextmanager
    def backward(self, *, last: bool) -> Iterator[None]:
        """Around one micro-batch's backward pass, which may be the step's `last`."""
        self._backward_at, self._last = len(self._used_by) - 1, last
        yield
        self._backward_reaches(self._first_trainable)
        for bucket in self._used_by[self._backward_at]:
            bucket.close_gradients(last=last)
        self._reducing += self._holding_gradients(self._used_by[self._backward_at])
        for bucket in self.buckets:
            bucket.release_weights()
        self._backward_at = None

    def _backward_reaches(self, layer: int) -> None:
        if self._backward_at is None:
            if any(isinstance(bucket, FsdpBucket) for bucket in self.buckets):
                raise RuntimeError("under ddp=fsdp, only the pipeline may run a backward pass")
            return
        while self._backward_at > layer:
            left, entered = self._backward_at, self._backward_at - 1
            done = [b for b in self._used_by[left] if b.layout.layers.start == left]
            self._finish_reductions()  # they overlapped with the layer just finished
            for bucket in done:
                bucket.close_gradients(last=self._last)
                bucket.release_weights()
            self._reducing += self._holding_gradients(done)
            self.before_layer(entered, entered - 1)
            for bucket in self._used_by[entered]:
                if bucket.layout.layers[-1] == entered:
                    bucket.open_gradients()
            self._backward_at = entered

    @staticmethod
    def _holding_gradients(buckets: Sequence[Bucket]) -> list[Bucket]:
        return [bucket for bucket in buckets if isinstance(bucket, FsdpBucket)]

    def _finish_reductions(self) -> None:
        while self._reducing:
            self._reducing.pop().finish_reduce()


class _Mark(torch.autograd.Function):
    """Identity that calls `notify` in backward. Autograd runs the newest node first, so by then
    it has run all nodes of the later layers, and none of the marked one."""

    @staticmethod
    def forward(ctx: Any, notify: Callable[[], None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.notify = notify
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)  # not views, so they may be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.notify()
        return None, *grads
