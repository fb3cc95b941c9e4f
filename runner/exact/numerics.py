"""The `Numerics` of `train.exact`, under which no bit of a run depends on the layout.

    within a micro-batch   `train.exact_max_tp` slices at any tp size, summed in one fixed tree
    over micro-batches     gradients are added as 64-bit integers, and so in any order
    over the model         the loss and the gradient's norm are sums of integers too

`docs/exact.md` says what that costs, and what it refuses.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.distributed.groups import ProcessGroups
from runner.distributed.norms import local_peak, own_elements, reproducible_norms
from runner.distributed.numerics import (
    GatheredScalars,
    LayerScope,
    LinearSplit,
    Numerics,
    SavedTensor,
    Scalars,
)
from runner.distributed.placement import Shard, placement_of
from runner.errors import InputError
from runner.exact.checksum import Checksum
from runner.exact.fixed_point import FixedPoint, IntegerAccumulator
from runner.exact.fusion import compiled_exactly
from runner.exact.guard import (
    HEADS,
    GuardedLayers,
    is_outside_regions,
    is_split,
    mark_split,
    unchecked,
)
from runner.exact.saved_activations import mark_replicated, save_own_tokens
from runner.exact.separate_uses import held_parameters, separate_use, substituted
from runner.exact.slices import linear_backward, linear_forward, run_slices, sum_results, sum_slices
from runner.kernels.matmul import MainGrad
from runner.kernels.reproducible import padded, standalone, standalone_parts
from runner.kernels.threads import all_threads

log = logging.getLogger(__name__)

T = TypeVar("T")

RESOLUTION = 2.0**-32  # of a sum of scalars, which may then have four million terms


class ExactNumerics(Numerics):
    layout_invariant = True
    accumulator_dtype = torch.int64
    norm_failure = (
        "a weight's gradient is not finite, or too large for the accumulators of train.exact"
    )

    def __init__(self, mesh: ProcessGroups, slices: int) -> None:
        super().__init__(mesh)
        self.slices, self.fixed_point = slices, FixedPoint(mesh.device)
        self.shards_saved_tensors = mesh.layout.sequence_parallel and mesh.tp.size > 1
        mesh.sequence_parallel = False  # layers get whole sequences; see `saved_activations.py`

    # Compilation

    def start_compiling(self) -> None:
        self.fixed_point.is_compiled = True

    def fused(self, function: Callable[..., T]) -> Callable[..., T]:
        return compiled_exactly(function) if self.fixed_point.is_compiled else function

    # Outside a tensor-parallel region

    def save(self, x: Tensor) -> SavedTensor:
        return save_own_tokens(x, self.mesh.tp)

    def as_replicated(self, x: Tensor) -> Tensor:
        if self.shards_saved_tensors and is_outside_regions(x):
            mark_replicated(x)
        return x

    # Inside a tensor-parallel region

    def enter_region(self, x: Tensor) -> Tensor:
        return x  # its gradient is summed where the slices are cut

    def map_slices(
        self, function: Callable[..., Tensor], *args: Any, owners: Sequence[nn.Module] = ()
    ) -> Tensor:
        if self.slices == 1:
            return function(*args)
        with unchecked():
            return mark_split(torch.cat(run_slices(function, self, args, owners), HEADS))

    def reduce_slices(
        self, function: Callable[..., Tensor], *args: Any, owners: Sequence[nn.Module] = ()
    ) -> Tensor:
        if self.slices == 1:
            return function(*args)
        with unchecked():
            return sum_results(run_slices(function, self, args, owners), self)

    def self_sliced(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        with unchecked():
            return function(*args)

    def own_arithmetic(
        self, function: Callable[..., Tensor], *args: Any, returns_split: bool
    ) -> Tensor:
        with torch._C.DisableTorchFunction():  # each mode would cost a call for each operation
            result = function(*args)
        return mark_split(result) if returns_split else result

    def split_rows(self, matrix: Tensor, slices: Sequence[range]) -> Sequence[Tensor]:
        return [standalone(part) for part in matrix.split([*map(len, slices)])]

    def input_gradient(self, partials: Iterator[Tensor]) -> Tensor:
        return sum_slices(partials, self)

    def element_wise(self, kernel: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: self.own_arithmetic(padded, kernel, x, returns_split=is_split(x))

    def separate_uses(self, owners: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
        return substituted([(m, name, separate_use(p)) for m, name, p in held_parameters(owners)])

    def require_replicated(self, x: Tensor, user: str) -> None:
        if self.slices > 1 and is_split(x):
            raise InputError(
                f"train.exact: {user} is called between a column-parallel and a row-parallel "
                "layer, where its result would depend on parallel.tp. Move it after the "
                "row-parallel layer, or set train.exact_max_tp=1"
            )

    def for_stage(self, layers: Mapping[str, nn.Module]) -> LayerScope:
        return GuardedLayers(layers, self)

    # A linear layer

    def linear_split(self, weights: Sequence[Tensor], *, row: bool) -> LinearSplit:
        sizes = (placement_of(weight).shape[1 if row else 0] for weight in weights)
        return LinearSplit(row, [len(own) for size in sizes for own in self.own_slices(size)])

    def linear_forward(
        self, x: Tensor, bias: Tensor | None, matrices: Sequence[Tensor], split: LinearSplit
    ) -> Tensor:
        with all_threads():
            return linear_forward(x, bias, matrices, split, self)

    def linear_backward(
        self,
        grad: Tensor,
        x: Tensor | None,
        matrices: Sequence[Tensor],
        main_grads: Sequence[MainGrad | None],
        split: LinearSplit,
    ) -> Tensor:
        with all_threads():
            return linear_backward(grad, x, matrices, main_grads, split, self)

    def bias_gradient(self, grad: Tensor, split: LinearSplit) -> Tensor:
        if split.row or self.slices == 1:
            return super().bias_gradient(grad, split)
        with all_threads():
            pieces = standalone_parts(grad.reshape(-1, grad.size(-1)), split.widths)
        return standalone(*(piece.sum(0) for piece in pieces))

    # The gradient accumulators

    def start_step(self, loss_scale: float) -> None:
        self.fixed_point.reset(loss_scale)

    def accumulator(self, total: Tensor) -> MainGrad:
        return IntegerAccumulator(total, self.fixed_point)

    def flush_gradients(self) -> None:
        self.fixed_point.flush()

    def read_gradients(self, totals: Tensor, out: Tensor) -> None:
        self.fixed_point.decode(totals, out)

    # The step's scalars

    def gather_sums(
        self, terms: Mapping[str, Sequence[Tensor]], others: Scalars
    ) -> tuple[dict[str, float], GatheredScalars]:
        """A term's whole and fractional parts are summed apart, as integers in float64."""
        values = dict(others)
        for name, own in terms.items():
            values[name] = values[f"{name} fraction"] = 0.0
            if own:
                stacked = torch.stack(list(own)).double()
                values[name] = (whole := stacked.round()).sum()
                values[f"{name} fraction"] = ((stacked - whole) / RESOLUTION).round().sum()
        table = self.mesh.gather_scalars(values)
        sums = {
            name: table[name].sum() + table[f"{name} fraction"].sum() * RESOLUTION for name in terms
        }
        return {name: total.item() for name, total in sums.items()}, table

    def norm_values(self, shards: Sequence[Shard], p: float, micro_batches: int) -> Scalars:
        overflow_ratio = self.fixed_point.overflow_ratio(micro_batches)
        with all_threads():
            return {"peak": local_peak(_own_gradients(shards)), "overflow_ratio": overflow_ratio}

    def norm(self, shards: Sequence[Shard], p: float, table: GatheredScalars) -> float:
        """It takes a second all-gather, as the powers are relative to the largest element."""
        overflow_ratio = table["overflow_ratio"].amax().item()
        if 1 <= overflow_ratio < math.inf:
            log.warning(
                "a gradient is %.3g times too large for the accumulators of train.exact, so this "
                "step is skipped. If the loss is that large by design, scale it down",
                overflow_ratio,
            )
        if not overflow_ratio < 1:
            return math.nan
        with all_threads():
            return reproducible_norms({"peak": _own_gradients(shards)}, p, self.mesh, table)["peak"]

    def weight_metrics(self, shards: Sequence[Shard]) -> Callable[[], Mapping[str, float]]:
        return Checksum(shards, self.mesh)

    def check_optimizer(self, name: str, build: Callable[[list[Tensor]], Optimizer]) -> None:
        """Update a vector whole and in pieces: a kernel may round differently at a tensor's end."""
        results, device = [], self.mesh.device
        for length in (1024, 7):
            weights, *gradients = torch.randn(4, 1024, generator=torch.Generator()).to(device)
            optimizer = build(pieces := list(weights.split(length)))
            for gradient in gradients:
                for piece, grad in zip(pieces, gradient.split(length), strict=True):
                    piece.grad = grad
                optimizer.step()
            results.append(weights)
        if not torch.equal(*results):
            raise InputError(
                f"train.exact: the bits of optim.name={name}'s updates depend on how a tensor "
                "is sharded. It must work element by element, without fused kernels"
            )


def _own_gradients(shards: Sequence[Shard]) -> list[Tensor]:
    return [own_elements(shard, shard.grad) for shard in shards if shard.trainable]
