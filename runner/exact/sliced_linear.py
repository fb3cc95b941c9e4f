"""The matmuls of a tensor-parallel linear layer, one slice at a time.

`split.widths` has this rank's slices of one stacked matrix after another. For Q, K and V in two
slices that is [q0, q1, k0, k1, v0, v1], and slice 0 is one matmul with the rows of q0, k0 and v0.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.distributed.numerics import LinearSplit, Numerics
from runner.exact.slices import sum_slices
from runner.kernels.matmul import MainGrad, matmul, weight_gradient
from runner.kernels.reproducible import standalone


def forward(
    x: Tensor,
    bias: Tensor | None,
    matrices: Sequence[Tensor],
    split: LinearSplit,
    numerics: Numerics,
) -> Tensor:
    row, widths = split
    if row:
        pairs = zip(x.split(widths, -1), matrices[0].split(widths, 1), strict=True)
        partials = (matmul(standalone(part), standalone(w).T, _moved(bias)) for part, w in pairs)
        return sum_slices(partials, numerics).to(x.dtype)
    x, cut = standalone(x), _Columns(widths, len(matrices))
    biases = [None] * cut.slices if bias is None else cut.joined(bias, 0)
    pairs = zip(cut.matrices(matrices), biases, strict=True)
    outputs = [cut.pieces(matmul(x, w.T, b), i, -1) for i, (w, b) in enumerate(pairs)]
    return standalone(*(piece for layer in zip(*outputs, strict=True) for piece in layer), dim=-1)


def backward(
    grad: Tensor,
    x: Tensor | None,
    matrices: Sequence[Tensor],
    main_grads: Sequence[MainGrad | None],
    split: LinearSplit,
    numerics: Numerics,
) -> Tensor:
    """Return the input's gradient, and add the weights' to `main_grads`."""
    row, widths = split
    if row:
        grad = standalone(grad)
        if x is not None and main_grads[0] is not None:
            for into, part in zip(main_grads[0].split(widths, 1), x.split(widths, -1), strict=True):
                into.add_(weight_gradient(grad, standalone(part)))
        parts = [matmul(grad, standalone(w)) for w in matrices[0].split(widths, 1)]
        return standalone(*parts, dim=-1)
    cut, inputs = _Columns(widths, len(matrices)), None if x is None else standalone(x)
    targets = cut.by_slice(main_grads)

    def partials() -> Iterator[Tensor]:
        for i, (part, w) in enumerate(
            zip(cut.joined(grad, -1), cut.matrices(matrices), strict=True)
        ):
            if inputs is not None:
                pieces = cut.pieces(weight_gradient(part, inputs), i, 0)
                for into, piece in zip(targets[i], pieces, strict=True):
                    if into is not None:
                        into.add_(piece)
            yield matmul(part, w)

    return sum_slices(partials(), numerics).to(grad.dtype)


def _moved(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else standalone(bias)


class _Columns:
    """Regroups the output features of stacked layers, so that each slice needs one matmul."""

    def __init__(self, widths: Sequence[int], layers: int) -> None:
        self.widths, self.slices = list(widths), len(widths) // layers

    def by_slice(self, layers: Sequence[Any]) -> list[list[Any]]:
        """For each slice, its rows of each layer's weight or gradient, which may be None."""
        count = self.slices
        rows = [
            [None] * count if layer is None else layer.split(self.widths[i * count :][:count])
            for i, layer in enumerate(layers)
        ]
        return [list(pieces) for pieces in zip(*rows, strict=True)]

    def matrices(self, layers: Sequence[Tensor]) -> Iterator[Tensor]:
        return (standalone(*pieces) for pieces in self.by_slice(layers))

    def joined(self, stacked: Tensor, dim: int) -> Iterator[Tensor]:
        """Each slice's features of `stacked`, which has all of one layer's before the next's."""
        if self.slices == 1:
            return iter([standalone(stacked)])
        pieces = stacked.split(self.widths, dim)
        return (standalone(*pieces[i :: self.slices], dim=dim) for i in range(self.slices))

    def pieces(self, result: Tensor, index: int, dim: int) -> Sequence[Tensor]:
        """Each layer's features in the `result` of slice number `index`."""
        return torch.split(result, self.widths[index :: self.slices], dim)
