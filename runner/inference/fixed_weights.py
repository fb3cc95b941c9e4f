"""Faster linear layers for the length of one call, between steps that change the weights.

`fixed_weights` lets each layer's operator prepare, at its first use, what it otherwise computes for
each token. LoRA joins its factors. On a CPU the weights may also be packed: with a few rows, oneDNN
spends a third of a matmul on rearranging them. Layers that share a matmul share a packed copy, and
in fp32 it includes their adapters. All copies are freed at the end.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from runner.distributed.collectives import reduce_from_tp_region
from runner.distributed.numerics import Numerics
from runner.kernels import cpu
from runner.kernels.matmul import compute_weight
from runner.nn.head import VocabParallelHead
from runner.nn.layers import LinearOperator, ParallelLinear, Wrapper
from runner.pipeline.model import Model

# Of one rank's weights. The free memory doesn't decide it, as a resume must round in the same way.
MOST_PACKED_BYTES = 2 << 30


@contextlib.contextmanager
def fixed_weights(model: Model, *, packs: bool) -> Iterator[None]:
    """Around forward passes over whole sequences. `packs` says that there may be many."""
    if type(model.mesh.numerics) is not Numerics:  # which has matmuls of its own
        yield
        return
    dtype, packs = model.stages()[-1].dtype, packs and _can_pack(model)
    modules = [module for stage in model.stages() for module in stage.modules()]
    operators = {m: m.operator for m in modules if isinstance(m, ParallelLinear)}
    heads = [compute_weight(m.weight) for m in modules if isinstance(m, VocabParallelHead)]
    heads = [weight for weight in heads if packs and not cpu.is_packed(weight)]
    wrap: Wrapper = _PackedOperator if packs else lambda operator: operator
    model.data_parallel.wait_for_weights()
    try:
        for layer, operator in operators.items():
            layer.operator = operator.for_decoding(wrap, dtype)
        for weight in heads:
            cpu.pack(weight, dtype)
        yield
    finally:
        for layer, operator in operators.items():
            layer.operator = operator
        for weight in heads:
            cpu.unpack(weight)


def _can_pack(model: Model) -> bool:
    """FSDP is chosen to avoid whole copies."""
    if model.mesh.device.type != "cpu" or model.data_parallel.gathers_in_each_pass:
        return False
    buckets = model.data_parallel.buckets
    return sum(bucket.weights.nbytes for bucket in buckets) <= MOST_PACKED_BYTES


class _PackedOperator(LinearOperator):
    """Multiplies by a packed copy of `base`'s matrices, or else leaves the work to `base`."""

    def __init__(self, base: LinearOperator) -> None:
        self._base = base
        self._packed: dict[tuple[ParallelLinear, ...], Tensor | None] = {}

    def column(self, layers: Sequence[ParallelLinear], x: Tensor, bias: Tensor | None) -> Tensor:
        y = self._product(tuple(layers), x, bias)
        return self._base.column(layers, x, bias) if y is None else y

    def row(self, layer: ParallelLinear, x: Tensor) -> Tensor:
        bias, mesh = layer.bias, layer.mesh
        y = self._product((layer,), x, bias if mesh.tp.rank == 0 else None)
        return self._base.row(layer, x) if y is None else reduce_from_tp_region(y, mesh)

    def matrix(self, layer: ParallelLinear) -> Tensor | None:
        return self._base.matrix(layer)

    def _product(
        self, layers: tuple[ParallelLinear, ...], x: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        with torch._C.DisableTorchFunction():  # autocast would cost a call for each operation
            if layers not in self._packed:
                self._packed[layers] = self._pack(layers)
            if (packed := self._packed[layers]) is None or not x.numel():
                return None
            rounded = x.to(compute_weight(layers[0].weight).dtype)
            return cpu.multiply_packed(rounded, packed, bias).to(x.dtype)

    def _pack(self, layers: Sequence[ParallelLinear]) -> Tensor | None:
        matrices = [m for layer in layers if (m := self._base.matrix(layer)) is not None]
        if len(matrices) < len(layers):
            return None
        joined = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        return cpu.packed_copy(joined, joined.dtype) if cpu.gains_by_packing(joined) else None
