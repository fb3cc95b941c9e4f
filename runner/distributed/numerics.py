"""`Numerics`: every sum whose order, and so whose rounding, could depend on the layout.

Layers, buckets and the trainer leave those to `mesh.numerics`. In a step they come in this order:

    start_step                      the gradient accumulators are reset
    linear_forward, map_slices, ... each layer's tensor-parallel region, forward
    linear_backward                 and backward, which adds to each weight's `accumulator`
    flush_gradients                 a bucket's gradients are complete, and may be reduced
    read_gradients                  the reduced accumulators become `Shard.grad`
    norm_values, gather_sums, norm  the step's one all-gather: the loss and the gradient's norm

A region is computed in `slices` parts, each with its own heads or features. This class is the
standard numerics, which is the fastest: each tp rank has one slice, and all sums are in floating
point. A subclass can choose more slices, so that kernels see the same shapes at any tp size.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.distributed.collectives import (
    copy_to_tp_region,
    reduce_from_tp_region,
    start_gather,
    start_reduce,
)
from runner.distributed.groups import ProcessGroups
from runner.distributed.norms import combine_norms, local_grad_norm
from runner.distributed.placement import Shard
from runner.kernels import cpu
from runner.kernels.matmul import MainGrad, add_weight_gradient_, matmul, stacked_view

T = TypeVar("T")
Scalars = Mapping[str, Tensor | float]
GatheredScalars = dict[str, Tensor]  # each all-gathered scalar, as a vector over the ranks


class LinearSplit(NamedTuple):
    """How a linear layer's features are divided."""

    row: bool  # its inputs are split, as in a row-parallel layer; otherwise its outputs
    widths: list[int]  # of each matrix's slices on this rank, if the numerics needs them


class SavedTensor(NamedTuple):
    """What a rank keeps of a tensor until the backward pass."""

    kept: Tensor
    restore: Callable[[], Tensor]

    @classmethod
    def whole(cls, x: Tensor) -> "SavedTensor":
        kept, version = x.detach(), x._version

        def restore() -> Tensor:
            if kept._version != version:  # autograd leaves this check to a hook that saves tensors
                raise RuntimeError(
                    f"a tensor of shape {list(kept.shape)}, which the backward pass needs, has "
                    "been modified by an inplace operation"
                )
            return kept

        return cls(kept, restore)


class LayerScope:
    """What a `Numerics` does around each layer of one stage."""

    def around(
        self, name: str, layer: nn.Module, *, decoding: bool
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def output(self, x: Tensor) -> Tensor:
        """A layer's output, as the next layer gets it."""
        return x


class Numerics:
    # Whether results must have the same bits on every layout. Code that would otherwise size its
    # work by the layout, or take a kernel that rounds by a tensor's length, checks this.
    layout_invariant = False
    shards_saved_tensors = False  # whether `save` does
    accumulator_dtype: torch.dtype | None = None  # None: that of the master weights
    norm_failure = "each layer's gradient is finite, but the norm of them all is not"

    def __init__(self, mesh: ProcessGroups) -> None:
        self.mesh = mesh
        self.slices = mesh.tp.size  # over all tp ranks

    def unsliced(self, mesh: ProcessGroups) -> Self:
        """These numerics with a single slice, for `mesh`, which has no tensor parallelism."""
        numerics = copy.copy(self)
        numerics.mesh, numerics.slices = mesh, 1
        return numerics

    # Compilation

    def start_compiling(self) -> None:
        """For `train.compile`, which leaves the layers alone if they are `layout_invariant`."""

    def fused(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, compiled by itself if layers can't be. IEEE 754 must fix all of its bits."""
        return function

    # Outside a tensor-parallel region

    def saving_activations(self) -> contextlib.AbstractContextManager[object]:
        """Around a stage's forward pass, and so outside any recomputation's hooks."""
        if not self.shards_saved_tensors:
            return contextlib.nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self.save, lambda saved: saved.restore())

    def save(self, x: Tensor) -> SavedTensor:
        return SavedTensor.whole(x)

    def as_replicated(self, x: Tensor) -> Tensor:
        """Note that `x` lies outside any region, for the sake of `save`, and return it."""
        return x

    # Inside a tensor-parallel region

    def own_slices(self, size: int) -> list[range]:
        """This rank's slices of `size` features. Together they are its usual share."""
        slices = self.slices
        own = self.mesh.tp.share(slices)
        return [range(size * i // slices, size * (i + 1) // slices) for i in own]

    def enter_region(self, x: Tensor) -> Tensor:
        """`x` as an input of all slices. Its gradient will be the sum of theirs."""
        return copy_to_tp_region(x, self.mesh)

    def map_slices(
        self, function: Callable[..., Tensor], *args: Any, owners: Sequence[nn.Module] = ()
    ) -> Tensor:
        """`function(*args)` for each slice, joined to [batch, this rank's heads, ...].

        A slice gets its heads of such tensors among `args`, and its part of `owners`' parameters.
        """
        return function(*args)

    def reduce_slices(
        self, function: Callable[..., Tensor], *args: Any, owners: Sequence[nn.Module] = ()
    ) -> Tensor:
        """Like `map_slices`, but each result is partial, and their sum leaves the region."""
        return reduce_from_tp_region(function(*args), self.mesh)

    def self_sliced(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Call `function`, which sees to the slices itself, without checking its operations."""
        return function(*args)

    def own_arithmetic(
        self, function: Callable[..., Tensor], *args: Any, returns_split: bool
    ) -> Tensor:
        """The same for a `function` that also chooses its dtypes and its threads itself."""
        return function(*args)

    def split_rows(self, matrix: Tensor, slices: Sequence[range]) -> Sequence[Tensor]:
        """For self-sliced code: this rank's `matrix`, cut into its `own_slices`."""
        return [matrix]

    def input_gradient(self, partials: Iterator[Tensor]) -> Tensor:
        """For self-sliced code: the gradient of what `enter_region` gave, from each slice's."""
        return next(partials)

    def element_wise(self, kernel: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """An activation function, for tensors whose size depends on the layout."""
        return kernel

    def separate_uses(self, owners: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
        """Inside, the gradients of `owners` count as those of a micro-batch of their own."""
        return contextlib.nullcontext()

    def require_replicated(self, x: Tensor, user: str) -> None:
        """`user` must not be called inside a region. Only some numerics can tell."""

    def for_stage(self, layers: Mapping[str, nn.Module]) -> LayerScope:
        return LayerScope()

    # A linear layer, whose `matrices` [outputs, inputs] are stacked. Autograd is `nn/linear.py`'s.

    def linear_split(self, weights: Sequence[Tensor], *, row: bool) -> LinearSplit:
        return LinearSplit(row, [])

    def linear_forward(
        self, x: Tensor, bias: Tensor | None, matrices: Sequence[Tensor], split: LinearSplit
    ) -> Tensor:
        mesh, row = self.mesh, split.row
        if not row:
            x = start_gather(x, mesh)()
        if len(matrices) > 1 or (y := cpu.packed_linear(x, matrices[0], bias)) is None:
            y = matmul(x, _stacked(matrices).T, bias)
        return start_reduce(y, mesh)() if row and mesh.tp.size > 1 else y

    def linear_backward(
        self,
        grad: Tensor,
        x: Tensor | None,
        matrices: Sequence[Tensor],
        main_grads: Sequence[MainGrad | None],
        split: LinearSplit,
    ) -> Tensor:
        """Return the input's gradient, and add the weights' to `main_grads`.

        The collectives overlap with the matmuls. Without `x`, no weight learns.
        """
        mesh, row = self.mesh, split.row
        if row:
            grad = start_gather(grad, mesh)()
        gathering = None if row or x is None else start_gather(x, mesh)
        partial = matmul(grad, _stacked(matrices))
        x = gathering() if gathering else x
        reducing = None if row else start_reduce(partial, mesh)
        if x is not None:
            _add_weight_gradients(main_grads, grad, x, [*map(len, matrices)])
        return reducing() if reducing else partial

    def bias_gradient(self, grad: Tensor, split: LinearSplit) -> Tensor:
        return grad.reshape(-1, grad.size(-1)).sum(0)

    # The gradient accumulators, which sum over micro-batches and are then reduced over ranks

    def start_step(self, loss_scale: float) -> None:
        """The step's gradients will be about `loss_scale` times those of the mean loss."""

    def accumulator(self, total: Tensor) -> MainGrad:
        """What backward adds a parameter's gradients to, given its part of a bucket."""
        return total

    def flush_gradients(self) -> None:
        """Add to the buckets whatever the accumulators have held back."""

    def read_gradients(self, totals: Tensor, out: Tensor) -> None:
        """With an `accumulator_dtype`: convert reduced `totals` for the optimizer."""
        out.copy_(totals)

    # The step's scalars. All ranks make these calls together.

    def gather_sums(
        self, terms: Mapping[str, Sequence[Tensor]], others: Scalars
    ) -> tuple[dict[str, float], GatheredScalars]:
        """Sum each name's `terms` over all ranks, and all-gather `others` in the same call."""
        own = {name: sum(tensors) for name, tensors in terms.items()}
        table = self.mesh.gather_scalars({**others, **own})
        return {name: table[name].sum().item() for name in terms}, table

    def norm_values(self, shards: Sequence[Shard], p: float, micro_batches: int) -> Scalars:
        """What this rank adds to that all-gather for the norm of a step with `micro_batches`."""
        return {"norm": local_grad_norm(shards, p, self.mesh.device)}

    def norm(self, shards: Sequence[Shard], p: float, table: GatheredScalars) -> float:
        """The gradient's p-norm, which isn't finite if the gradient is unusable."""
        return combine_norms(table["norm"], p).item()

    def weight_metrics(self, shards: Sequence[Shard]) -> Callable[[], Mapping[str, float]]:
        """A function that gives further metrics after each update."""
        return dict

    def check_optimizer(self, name: str, build: Callable[[list[Tensor]], Optimizer]) -> None:
        """Refuse an optimizer that would undo what these numerics promise."""


def _add_weight_gradients(
    main_grads: Sequence[MainGrad | None], grad: Tensor, x: Tensor, heights: list[int]
) -> None:
    """With one matmul, if the gradients lie side by side in a bucket."""
    tensors = [into for into in main_grads if isinstance(into, Tensor)]
    if len(tensors) == len(main_grads) and (whole := stacked_view(tensors)) is not None:
        add_weight_gradient_(whole, grad, x)
        return
    for into, columns in zip(main_grads, grad.split(heights, -1), strict=True):
        if into is not None:
            add_weight_gradient_(into, columns, x)


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """Buckets keep a layer's weights side by side, so this copies only if some are frozen."""
    view = stacked_view(matrices)
    return torch.cat(list(matrices)) if view is None else view
