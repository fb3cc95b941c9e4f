"""LoRA: a frozen linear layer computes `x @ (W + scale * B @ A).T`, and only A and B learn.

The factor that shares the weight's split dimension is split like it, and multiplied by
`parallel_linear`. The other is replicated, and multiplied outside the tensor-parallel region. So
only `rank` features a token cross between ranks. Both are kept in fp32, and cast at each use.
"""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.lora import LoraConfig
from runner.config.request import suggest
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import Placement, place, placement_of
from runner.errors import InputError
from runner.lora.adapter_dropout import AdapterDropout, pass_batch_to_dropout
from runner.nn.linear import parallel_linear

TRAINED = ("lora_A", "lora_B", "lora_tokens")


class AdaptableLinear(nn.Module):
    """What the column- and row-parallel layers share. `add_adapters` gives one its factors."""

    mesh: Mesh
    weight: nn.Parameter
    lora_A: nn.Parameter  # [rank, inputs]
    lora_B: nn.Parameter  # [outputs, rank]
    lora_dropout: AdapterDropout | None
    adapter_scale: float | None = None  # None: it has no adapter


def is_adapter(name: str) -> bool:
    return name.rpartition(".")[2] in TRAINED


def add_column_adapters(y: Tensor, x: Tensor, layers: Sequence[AdaptableLinear]) -> Tensor:
    """Add the adapters' outputs to `y`, the joined output of column-parallel `layers`.

    Their As are stacked and their Bs form a block-diagonal matrix, so however many layers there
    are, this takes two matmuls and the collectives of one layer. With dropout, each A has its own
    input.
    """
    scales = [layer.adapter_scale for layer in layers if layer.adapter_scale is not None]
    if not scales:
        return y
    factors: list[Tensor] = []
    inputs = []
    for layer in layers:
        if layer.adapter_scale is not None and not any(layer.lora_A is a for a in factors):
            factors.append(layer.lora_A)
            inputs.append(_adapter_input(x, layer))
    if inputs[0] is x:
        stacked = factors[0] if len(factors) == 1 else torch.cat(factors)
        low_rank = F.linear(x, stacked.to(x.dtype)) * scales[0]
    else:
        pairs = zip(inputs, factors, strict=True)
        low_rank = torch.cat([F.linear(own, a.to(x.dtype)) for own, a in pairs], -1) * scales[0]
    blocks = [_block_row(layer, factors) for layer in layers]
    if layers[0].mesh.exact_slices:  # train.exact slices a matrix by its global height
        for block, layer in zip(blocks, layers, strict=True):
            if not isinstance(block, nn.Parameter):
                place(block, placement_of(layer.weight))
    return y + parallel_linear(low_rank, blocks, None, layers[0].mesh, row=False)


def _adapter_input(x: Tensor, layer: AdaptableLinear) -> Tensor:
    return x if layer.lora_dropout is None else layer.lora_dropout(x)


def _block_row(layer: AdaptableLinear, factors: Sequence[Tensor]) -> Tensor:
    """`layer`'s B, padded with zeros for the other layers' As among `factors`."""
    rank = factors[0].size(0)
    if layer.adapter_scale is None:
        return factors[0].new_zeros(layer.weight.size(0), rank * len(factors))
    if len(factors) == 1:
        return layer.lora_B
    before = [a is layer.lora_A for a in factors].index(True)
    return F.pad(layer.lora_B, (rank * before, rank * (len(factors) - 1 - before)))


def add_row_adapter(y: Tensor, x: Tensor, layer: AdaptableLinear) -> Tensor:
    """Add the adapter's output, if there is one, to a row-parallel `layer`'s output `y`."""
    if layer.adapter_scale is None:
        return y
    x = _adapter_input(x, layer)
    low_rank = parallel_linear(x, [layer.lora_A], None, layer.mesh, row=True) * layer.adapter_scale
    return y + F.linear(low_rank, layer.lora_B.to(x.dtype))


def add_adapters(
    layers: Mapping[str, nn.Module], config: LoraConfig, fused_name: Callable[[str], str | None]
) -> None:
    """Freeze every parameter of `layers`, and give the layers in `config.targets` adapters.

    Modules with the same `fused_name` are one layer in other libraries, so they share their A.
    """
    modules = {
        path: module
        for name, layer in layers.items()
        for path, module in layer.named_modules(prefix=name)
    }
    for tensor in (tensor for layer in layers.values() for tensor in layer.parameters()):
        place(tensor.requires_grad_(False), replace(placement_of(tensor), base=True))
    shared: dict[str, nn.Parameter] = {}
    for name, layer in _targets(modules, config.targets).items():
        inputs = placement_of(layer.weight).shape[1]
        initial = Initial(std=(3 * inputs) ** -0.5)  # the variance of PEFT's Kaiming uniform
        first = _factor(layer.weight, 1, config.rank, initial)
        layer.lora_A = shared.setdefault(fused_name(name) or name, first)
        layer.lora_B = _factor(layer.weight, 0, config.rank, Initial())
        layer.adapter_scale, layer.lora_dropout = config.alpha / config.rank, None
        if config.dropout:
            weight = placement_of(layer.weight)
            layer.lora_dropout = AdapterDropout(config.dropout, layer.mesh, weight)
    for module in layers.values():
        pass_batch_to_dropout(module)


def _targets(modules: Mapping[str, nn.Module], globs: Sequence[str]) -> dict[str, AdaptableLinear]:
    linears = {name: m for name, m in modules.items() if isinstance(m, AdaptableLinear)}
    if not globs:
        raise InputError("model.lora.targets is empty, which leaves nothing to train")
    for glob in globs:
        if not any(fnmatch.fnmatchcase(name, glob) for name in linears):
            raise InputError(f"model.lora.targets: {_no_match(glob, modules, list(linears))}")
    return {
        name: layer
        for name, layer in linears.items()
        if any(fnmatch.fnmatchcase(name, glob) for glob in globs)
    }


def _no_match(glob: str, modules: Mapping[str, nn.Module], linears: Sequence[str]) -> str:
    endings = list(dict.fromkeys(f"*.{name.rpartition('.')[2]}" for name in linears))
    choices = f"; this model has {', '.join(endings)}" if endings else ""
    if (other := next((n for n in modules if fnmatch.fnmatchcase(n, glob)), None)) is None:
        return f"{glob} matches no module{suggest(glob, endings) or choices}"
    return (
        f"{glob} matches {other} ({type(modules[other]).__name__}), but only a "
        f"ColumnParallelLinear or a RowParallelLinear can have an adapter{choices}"
    )


def _factor(weight: Tensor, dim: int, rank: int, initial: Initial) -> nn.Parameter:
    """A matrix with `weight`'s dimension `dim`, placed as that is, and `rank` as the other."""
    like = placement_of(weight)
    shape = (like.shape[0], rank) if dim == 0 else (rank, like.shape[1])
    box = (like.box[0], range(rank)) if dim == 0 else (range(rank), like.box[1])
    if like.split_dim == dim:
        placement = replace(like, shape=shape, box=box, matmul=False, base=False)
    else:
        placement = Placement(shape, box)
    factor = nn.Parameter(torch.empty([len(part) for part in box], device="meta"))
    place(factor, replace(placement, initial=initial, hidden=True))
    return factor
