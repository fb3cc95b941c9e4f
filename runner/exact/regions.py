"""Running code inside a tensor-parallel region one slice at a time, under `train.exact`.

Without that mode, `by_slices` and `reduce_slices` call their function once, for this rank's share.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn

from runner.distributed.collectives import reduce_from_tp_region
from runner.distributed.initial import key_of
from runner.distributed.mesh import Mesh
from runner.distributed.placement import placement_of
from runner.exact.slices import own_slices, sum_slices, with_standalone_gradient
from runner.exact.uses import held_parameters, separate_use, substituted
from runner.kernels.attention import generator_of
from runner.nn.batch import Batch

HEADS = 1  # the split dimension of [batch, heads, sequence, head]

_is_checked = ContextVar("is_checked", default=True)
is_checked = _is_checked.get


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Around code that works slice by slice itself, and which `RegionGuard` should leave alone."""
    token = _is_checked.set(False)
    try:
        yield
    finally:
        _is_checked.reset(token)


def mark_split(x: Tensor) -> Tensor:
    """Note that `x` holds this rank's share of some features."""
    vars(x)["is_split"] = True
    return x


def is_split(x: Tensor) -> bool:
    """Whether `x` is marked, or is a parameter that is used on this rank's share of features."""
    placement = vars(x).get("placement")
    return "is_split" in vars(x) or bool(
        placement and (placement.split or placement.grad_needs_tp_reduce)
    )


def by_slices(
    function: Callable[..., Tensor], mesh: Mesh, *args: Any, owners: Sequence[nn.Module] = ()
) -> Tensor:
    """`function(*args)`, which returns [batch, this rank's heads, ...].

    Each slice gets its heads of such tensors among `args`, its part of the parameters of `owners`,
    and an RNG stream of its own.
    """
    if mesh.exact_slices in (None, 1):
        return function(*args)
    with unchecked():
        return mark_split(torch.cat(_results(function, mesh, args, owners), HEADS))


def reduce_slices(
    function: Callable[..., Tensor], mesh: Mesh, *args: Any, owners: Sequence[nn.Module] = ()
) -> Tensor:
    """Like `by_slices`, but `function` returns a partial result, which leaves the region summed."""
    if mesh.exact_slices in (None, 1):
        return reduce_from_tp_region(function(*args), mesh)
    with unchecked():
        return cast(Tensor, _Sum.apply(mesh, *_results(function, mesh, args, owners)))


def _results(
    function: Callable[..., Tensor], mesh: Mesh, args: Sequence[Any], owners: Sequence[nn.Module]
) -> list[Tensor]:
    indices, results = mesh.tp.share(mesh.tp_slices), []
    arguments = [_cut(value, mesh) for value in args]
    held = [(module, name, _cut_parameter(p, mesh)) for module, name, p in held_parameters(owners)]
    generator = generator_of(mesh.device)
    seed = generator.initial_seed()
    for own, index in enumerate(indices):
        generator.manual_seed(key_of(seed, index))
        with substituted([(module, name, parts[own]) for module, name, parts in held]):
            result = function(*(parts[own] for parts in arguments))
        results.append(with_standalone_gradient(result))
    generator.manual_seed(key_of(seed))
    return results


def _cut(value: Any, mesh: Mesh) -> Sequence[Any]:
    """An argument for each of this rank's slices."""
    count = mesh.tp_slices // mesh.tp.size
    if isinstance(value, Batch):
        batches = [value.with_fields(mask=mask) for mask in _cut(value.fields.get("mask"), mesh)]
        for batch in batches[1:]:
            batch.records = []  # a rank records its statistics once
        return batches
    if not isinstance(value, Tensor):
        return [value] * count
    if is_split(value) or (value.dim() == 4 and value.size(HEADS) > 1):
        return [_copy(part) for part in value.chunk(count, HEADS)]
    return _Replicate.apply(value, mesh, count) if value.requires_grad else [value] * count


def _cut_parameter(parameter: Tensor, mesh: Mesh) -> list[Tensor]:
    placement = placement_of(parameter)
    if placement.split_dim is None:
        return [separate_use(parameter) for _ in mesh.tp.share(mesh.tp_slices)]
    widths = [len(part) for part in own_slices(placement.shape[placement.split_dim], mesh)]
    return [_copy(part) for part in parameter.split(widths, placement.split_dim)]


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Replicate(torch.autograd.Function):
    """`copy_to_tp_region` for slices: a copy for each, whose gradients are summed over all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: Mesh, count: int) -> tuple[Tensor, ...]:
        ctx.mesh = mesh
        return tuple(x.detach() for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return sum_slices(map(_copy, grads), ctx.mesh), None, None


class _Sum(torch.autograd.Function):
    """`reduce_from_tp_region` for slices."""

    @staticmethod
    def forward(ctx: Any, mesh: Mesh, *partials: Tensor) -> Tensor:
        ctx.count = len(partials)
        return sum_slices(map(_copy, partials), mesh).to(partials[0].dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[grad] * ctx.count
