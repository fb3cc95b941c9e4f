"""Linear layers and embeddings that are split over the tensor-parallel ranks."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from runner.kernels.matmul import linear
from runner.parallel.collectives import copy_to_tp_region_and_matmul, reduce_from_tp_region
from runner.parallel.initial import Initial
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter


class ColumnParallelLinear(nn.Module):
    """A linear layer whose output features are split. It enters a tensor-parallel region."""

    def __init__(
        self, inputs: int, outputs: int, mesh: Mesh, *, bias: bool = True, std: float = 0.02
    ) -> None:
        super().__init__()
        self.mesh = mesh
        self.weight = parameter(outputs, inputs, initial=Initial(std=std), split=(0, mesh.tp))
        self.bias = parameter(outputs, initial=Initial(), split=(0, mesh.tp)) if bias else None
        self.precomputed: tuple[Tensor, Tensor, Tensor] | None = None  # set by `project`

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self.precomputed and self.precomputed[0] is x and self.precomputed[1] is weight:
            return _add(self.precomputed[2], self.bias)
        if self.mesh.tp.size == 1:
            return linear(x, weight, self.bias)
        return _add(copy_to_tp_region_and_matmul(x, [weight], self.mesh)[0], self.bias)


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Call several column-parallel layers on one input, at the communication cost of one.

    Their matmuls are done first, together. Each layer is then called as a module, and takes its
    result unless a hook or a subclass has changed its input. A wrapper communicates by itself.
    """
    shared = [m for m in layers if isinstance(m, ColumnParallelLinear) and m.mesh.tp.size > 1]
    if shared:
        weights = [layer.weight for layer in shared]
        outputs = copy_to_tp_region_and_matmul(x, weights, shared[0].mesh)
        for layer, weight, output in zip(shared, weights, outputs, strict=True):
            layer.precomputed = x, weight, output
    results = [layer(x) for layer in layers]
    for layer in shared:
        layer.precomputed = None
    return results


class RowParallelLinear(nn.Module):
    """A linear layer whose input features are split. It leaves a tensor-parallel region."""

    __call__: Callable[..., Tensor]

    def __init__(
        self, inputs: int, outputs: int, mesh: Mesh, *, bias: bool = True, std: float = 0.02
    ) -> None:
        super().__init__()
        self.mesh = mesh
        self.weight = parameter(outputs, inputs, initial=Initial(std=std), split=(1, mesh.tp))
        self.bias = parameter(outputs, initial=Initial()) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.mesh.tp.size == 1:
            return linear(x, self.weight, self.bias)
        return _add(reduce_from_tp_region(linear(x, self.weight), self.mesh), self.bias)


class VocabParallelEmbedding(nn.Module):
    """An embedding whose rows are split. The parts may differ in size, so nothing is padded."""

    __call__: Callable[..., Tensor]

    def __init__(self, vocab_size: int, hidden: int, mesh: Mesh, *, std: float = 0.02) -> None:
        super().__init__()
        self.mesh = mesh
        self.ids = mesh.tp.share(vocab_size)
        self.weight = parameter(vocab_size, hidden, initial=Initial(std=std), split=(0, mesh.tp))

    def forward(self, tokens: Tensor) -> Tensor:
        if self.mesh.tp.size == 1:
            return F.embedding(tokens, self.weight)
        mine = (tokens >= self.ids.start) & (tokens < self.ids.stop)
        rows = F.embedding((tokens - self.ids.start) * mine, self.weight)
        return reduce_from_tp_region(rows * mine[..., None], self.mesh)


def _add(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.to(x.dtype)
