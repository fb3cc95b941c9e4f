"""Linear layers and embeddings that are split over the tensor-parallel ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.distributed.collectives import reduce_from_tp_region
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.exact.regions import unchecked
from runner.kernels.matmul import compute_weight, main_grad, new_gradient
from runner.lora.layers import AdaptableLinear, TokenTable, add_column_adapters, add_row_adapter
from runner.nn.linear import Prepackable, parallel_linear


class ColumnParallelLinear(AdaptableLinear, Prepackable):
    """A linear layer whose output features are split. It enters a tensor-parallel region.

    With `copies`, that many consecutive ranks compute the same features.
    """

    __call__: Callable[..., Tensor]

    def __init__(
        self,
        inputs: int,
        outputs: int,
        mesh: Mesh,
        *,
        bias: bool = True,
        std: float = 0.02,
        copies: int = 1,
    ) -> None:
        super().__init__()
        self.mesh = mesh
        sharded = functools.partial(parameter, split=(0, mesh.tp), copies=copies)
        self.weight = sharded(outputs, inputs, initial=Initial(std=std), cast_to_compute_dtype=True)
        self.bias = sharded(outputs, initial=Initial()) if bias else None
        # Set by `project`: the input, the weight and the bias that it used, and the output.
        self.precomputed: tuple[Tensor, Tensor, Tensor | None, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, known = self.weight, self.bias, self.precomputed
        if known is not None and known[0] is x and known[1] is weight and known[2] is bias:
            # Autograd lets nobody change a part of the joined output in place.
            may_change = self._forward_hooks or type(self) is not ColumnParallelLinear
            return known[3].clone() if may_change else known[3]
        y = parallel_linear(x, [weight], bias, self.mesh, row=False)
        return add_column_adapters(y, x, [self])


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Call several column-parallel layers on one input, with one matmul and one collective.

    That matmul comes first. Each layer is then called as a module, and returns its part of the
    result unless a hook or a subclass has changed its input. A wrapped layer isn't fused.
    """
    fused = [m for m in layers if isinstance(m, ColumnParallelLinear) and not _is_packed(m)]
    weights, biases = [layer.weight for layer in fused], [layer.bias for layer in fused]
    present: list[Tensor] = [bias for bias in biases if bias is not None]
    if len(fused) > 1 and len(present) in (0, len(fused)):
        bias = torch.cat(present) if present else None
        joined = parallel_linear(x, weights, bias, fused[0].mesh, row=False)
        joined = add_column_adapters(joined, x, fused)
        for i, output in enumerate(joined.split([weight.size(0) for weight in weights], -1)):
            fused[i].precomputed = x, weights[i], biases[i], output
    results = [layer(x) for layer in layers]
    for layer in fused:
        layer.precomputed = None
    return results


def _is_packed(layer: ColumnParallelLinear) -> bool:
    return hasattr(layer.weight, "packed")  # prepacked for CPU decoding, so it can't be fused


class RowParallelLinear(AdaptableLinear, Prepackable):
    """A linear layer whose input features are split. It leaves a tensor-parallel region."""

    __call__: Callable[..., Tensor]

    def __init__(
        self, inputs: int, outputs: int, mesh: Mesh, *, bias: bool = True, std: float = 0.02
    ) -> None:
        super().__init__()
        self.mesh, split = mesh, (1, mesh.tp)
        self.weight = parameter(
            outputs, inputs, initial=Initial(std=std), split=split, cast_to_compute_dtype=True
        )
        self.bias = parameter(outputs, initial=Initial()) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.mesh.tp_slices == 1 or self.bias is None:
            y = parallel_linear(x, [self.weight], self.bias, self.mesh, row=True)
        else:
            y = parallel_linear(x, [self.weight], None, self.mesh, row=True) + self.bias.to(x.dtype)
        return add_row_adapter(y, x, self)


class VocabParallelEmbedding(TokenTable):
    """An embedding whose rows are split. The parts may differ in size, so nothing is padded."""

    __call__: Callable[..., Tensor]

    def __init__(self, vocab_size: int, hidden: int, mesh: Mesh, *, std: float = 0.02) -> None:
        super().__init__()
        self.mesh, self.ids, initial = mesh, mesh.tp.share(vocab_size), Initial(std=std)
        self.weight = parameter(
            vocab_size, hidden, initial=initial, split=(0, mesh.tp), cast_to_compute_dtype=True
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """The tokens' vectors, in fp32 or wider."""
        if self.mesh.tp.size == 1:
            rows = _look_up(tokens, self.weight)
        else:
            mine = (tokens >= self.ids.start) & (tokens < self.ids.stop)
            rows = _look_up((tokens - self.ids.start) * mine, self.weight) * mine[..., None]
            rows = reduce_from_tp_region(rows, self.mesh)
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return rows + self.embedding_offsets(tokens) if self.trained_tokens else rows


def _look_up(ids: Tensor, weight: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # as in T5's decoder, which begins in the middle of a stage
        return F.embedding(ids, weight).to(compute_weight(weight).dtype)
    with unchecked():
        rows: Tensor = _LookUp.apply(ids, weight)
    return rows


class _LookUp(torch.autograd.Function):
    """Adds to the gradient's rows in place, where autograd would allocate a dense gradient."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(ids)
        return F.embedding(ids, compute_weight(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        (ids,), total = ctx.saved_tensors, main_grad(ctx.weight)
        returned = new_gradient(ctx.weight) if total is None else None
        total = total if returned is None else returned
        assert total is not None
        total.index_add_(0, ids.flatten(), grad.reshape(-1, grad.size(-1)).to(total.dtype))
        return None, returned
