"""`ddp=local`: gradients in contiguous buckets, reduced while the last backward pass runs."""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from runner.parallel.mesh import Group, wait


class Reducer:
    """Leaves in each parameter's `.grad` its sum over `group`, divided by `divisor`."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        group: Group,
        divisor: int,
        bucket_bytes: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.group, self.divisor, self.dtype = group, divisor, dtype
        # Gradients become ready in about the reverse of the order in which parameters are used.
        self.members = _pack(parameters[::-1], bucket_bytes)
        self.buckets = [self._allocate(index) for index in range(len(self.members))]
        self._missing: list[int] | None = None  # for each bucket, during the last backward pass
        self._started: list[tuple[Tensor, list[dist.Work]]] = []

    def zero(self) -> None:
        for bucket in self.buckets:
            bucket.zero_()

    def before_last_backward(self) -> None:
        self._missing = [len(members) for members in self.members]

    def after_last_backward(self) -> None:
        """Start the buckets that an unused parameter held back, before another stage's start."""
        while len(self._started) < len(self.buckets):
            self._start_next()

    def finish(self) -> None:
        for bucket, (reduced, works) in zip(self.buckets, self._started, strict=True):
            wait(works)
            if reduced is not bucket:
                bucket.copy_(reduced)
        self._missing, self._started = None, []

    def _allocate(self, index: int) -> Tensor:
        sizes = [parameter.numel() for parameter in self.members[index]]
        bucket = self.members[index][0].new_zeros(sum(sizes))
        for parameter, view in zip(self.members[index], bucket.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_ready, index))
        return bucket

    def _on_ready(self, index: int, _: Tensor) -> None:
        if self._missing is None:
            return
        self._missing[index] -= 1
        # Strictly in order, so that the ranks' calls match whichever gradient comes first.
        while len(self._started) < len(self.buckets) and not self._missing[len(self._started)]:
            self._start_next()

    def _start_next(self) -> None:
        reduced = self.buckets[len(self._started)].div_(self.divisor).to(self.dtype)
        self._started.append((reduced, self.group.start_all_reduce_(reduced)))


def _pack(parameters: Sequence[Tensor], bucket_bytes: float) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    room = 0.0
    for parameter in parameters:
        if room <= 0:
            buckets.append([])
            room = bucket_bytes
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets
