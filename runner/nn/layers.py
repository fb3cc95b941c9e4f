"""Linear layers and embeddings that are split over the tensor-parallel ranks, as in Megatron-LM.

A model transform changes what they compute through two attributes, and needs no subclass: a linear
layer's `operator`, and an embedding's or a head's `row_offsets`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.distributed.collectives import reduce_from_tp_region
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.kernels import cpu
from runner.kernels.matmul import compute_weight, gradient_target
from runner.nn.layer import Layer
from runner.nn.linear import parallel_linear


class LinearOperator:
    """How linear layers compute. Those that `project` joins use the first one's operator."""

    def column(self, layers: Sequence["ParallelLinear"], x: Tensor, bias: Tensor | None) -> Tensor:
        """The outputs of column-parallel `layers` side by side, given their joined `bias`."""
        weights = [layer.weight for layer in layers]
        return parallel_linear(x, weights, bias, layers[0].mesh, row=False)

    def row(self, layer: "ParallelLinear", x: Tensor) -> Tensor:
        mesh, bias = layer.mesh, layer.bias
        if mesh.numerics.slices == 1 or bias is None:
            return parallel_linear(x, [layer.weight], bias, mesh, row=True)
        return parallel_linear(x, [layer.weight], None, mesh, row=True) + bias.to(x.dtype)

    def matrix(self, layer: "ParallelLinear") -> Tensor | None:
        """What `layer` multiplies its input by, [outputs, inputs], if that is all that it does."""
        return compute_weight(layer.weight) if type(self) is LinearOperator else None

    def for_decoding(self, wrap: "Wrapper", dtype: torch.dtype) -> "LinearOperator":
        """What stands in for it while the weights don't change and nothing learns.

        `wrap` goes around whatever part of it a `matrix` in `dtype` can replace.
        """
        return wrap(self)


Wrapper = Callable[[LinearOperator], LinearOperator]
PLAIN_OPERATOR = LinearOperator()


class ParallelLinear(Layer):
    """What the column-parallel, row-parallel and replicated layers share."""

    __call__: Callable[..., Tensor]

    weight: nn.Parameter  # [outputs, inputs]
    bias: nn.Parameter | None

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.operator = mesh, PLAIN_OPERATOR
        self.model_mesh = mesh  # `mesh` is what its matmul is split over, which may be less

    def prepack(self, dtype: torch.dtype) -> None:
        cpu.pack(self.weight, dtype)


class ColumnParallelLinear(ParallelLinear):
    """A linear layer whose output features are split. It enters a tensor-parallel region.

    With `copies`, that many consecutive ranks compute the same features.
    """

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
        super().__init__(mesh)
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
        return self.operator.column([self], x, bias)


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Call several column-parallel layers on one input, with one matmul and one collective.

    That matmul comes first. Each layer is then called as a module, and returns its part of the
    result unless a hook or a subclass has changed its input. A wrapped layer isn't fused, nor
    one that is prepacked for decoding.
    """
    fused = [
        m for m in layers if isinstance(m, ColumnParallelLinear) and not cpu.is_packed(m.weight)
    ]
    weights, biases = [layer.weight for layer in fused], [layer.bias for layer in fused]
    present: list[Tensor] = [bias for bias in biases if bias is not None]
    if len(fused) > 1 and len(present) in (0, len(fused)):
        bias = torch.cat(present) if present else None
        joined = fused[0].operator.column(fused, x, bias)
        for i, output in enumerate(joined.split([weight.size(0) for weight in weights], -1)):
            fused[i].precomputed = x, weights[i], biases[i], output
    results = [layer(x) for layer in layers]
    for layer in fused:
        layer.precomputed = None
    return results


def matrix_of(layer: nn.Module) -> Tensor | None:
    """The matrix that can stand in for a call of a column-parallel `layer` without a bias.

    There is none if a subclass, a wrapper or a hook would be left out.
    """
    if type(layer) is not ColumnParallelLinear or layer._forward_hooks or layer._forward_pre_hooks:
        return None
    return layer.operator.matrix(layer)


class RowParallelLinear(ParallelLinear):
    """A linear layer whose input features are split. It leaves a tensor-parallel region."""

    def __init__(
        self, inputs: int, outputs: int, mesh: Mesh, *, bias: bool = True, std: float = 0.02
    ) -> None:
        super().__init__(mesh)
        split = 1, mesh.tp
        self.weight = parameter(
            outputs, inputs, initial=Initial(std=std), split=split, cast_to_compute_dtype=True
        )
        self.bias = parameter(outputs, initial=Initial()) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.operator.row(self, x)


class ReplicatedLinear(ParallelLinear):
    """A linear layer outside any tensor-parallel region, of which every tp rank has a copy."""

    def __init__(
        self, inputs: int, outputs: int, mesh: Mesh, *, bias: bool = True, std: float = 0.02
    ) -> None:
        super().__init__(mesh.without_tp)
        self.model_mesh, initial = mesh, Initial(std=std)
        self.weight = parameter(outputs, inputs, initial=initial, cast_to_compute_dtype=True)
        self.bias = parameter(outputs, initial=Initial()) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.operator.row(self, self.mesh.numerics.as_replicated(x))


class RowOffsets(Protocol):
    """What is added to a few tokens' rows of a `TokenTable`'s weight, without forming the sum."""

    def of_tokens(self, table: "TokenTable", tokens: Tensor) -> Tensor:
        """What they add to the vectors of `tokens`."""

    def of_logits(self, table: "TokenTable", x: Tensor) -> Tensor:
        """What they add to their tokens' logits, [..., rows], inside the tensor-parallel region."""

    def among(self, ids: range) -> tuple[slice, Tensor]:
        """Which of the rows are in `ids`, and at which places there."""


class TokenTable(Layer):
    """What the embedding and the head share: a weight with a row for each token.

    The rows are split over the tp ranks. The parts may differ in size, so nothing is padded.
    """

    __call__: Callable[..., Tensor]

    def __init__(self, vocab_size: int, hidden: int, mesh: Mesh, *, std: float = 0.02) -> None:
        super().__init__()
        self.mesh, self.vocab_size, self.ids = mesh, vocab_size, mesh.tp.share(vocab_size)
        initial, split = Initial(std=std), (0, mesh.tp)
        self.weight = parameter(
            vocab_size, hidden, initial=initial, split=split, cast_to_compute_dtype=True
        )
        self.row_offsets: RowOffsets | None = None


class VocabParallelEmbedding(TokenTable):
    def forward(self, tokens: Tensor) -> Tensor:
        """The tokens' vectors, in fp32 or wider."""
        if self.mesh.tp.size == 1:
            rows = self._look_up(tokens)
        else:
            mine = (tokens >= self.ids.start) & (tokens < self.ids.stop)
            rows = self._look_up((tokens - self.ids.start) * mine) * mine[..., None]
            rows = reduce_from_tp_region(rows, self.mesh)
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return rows if self.row_offsets is None else rows + self.row_offsets.of_tokens(self, tokens)

    def _look_up(self, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # a decoder's embedding may be in the middle of a stage
            return F.embedding(ids, self.weight).to(compute_weight(self.weight).dtype)
        return self.mesh.numerics.self_sliced(_LookUp.apply, ids, self.weight)


class _LookUp(torch.autograd.Function):
    """Adds to the gradient's rows in place, where autograd would allocate a dense gradient."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(ids)
        return F.embedding(ids, compute_weight(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        (ids,) = ctx.saved_tensors
        total, returned = gradient_target(ctx.weight)
        total.index_add_(0, ids.flatten(), grad.reshape(-1, grad.size(-1)).to(total.dtype))
        return None, returned
