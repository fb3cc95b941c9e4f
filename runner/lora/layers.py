"""Training a few tokens' rows of a frozen embedding or head, as PEFT's `trainable_token_indices`.

`lora_tokens` [tokens, hidden] is added to the rows `token_ids` of the weight, and starts at zero.
Like LoRA's replicated factor, it is kept in fp32 and used outside the tensor-parallel region.

PEFT's `lora_dropout`, on each adapter's input, with masks that no layout changes.

LoRA: a frozen linear layer computes `x @ (W + scale * B @ A).T`, and only A and B learn.

The factor that shares the weight's split dimension is split like it, and multiplied by
`parallel_linear`. The other is replicated, and multiplied outside the tensor-parallel region. So
only `rank` features a token cross between ranks. Both are kept in fp32, and cast at each use.
"""

import bisect
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.lora import LoraConfig
from runner.config.request import suggest
from runner.config.schema import Config
from runner.distributed.collectives import copy_to_tp_region, own_positions
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import Placement, parameter, place, placement_of
from runner.errors import InputError
from runner.exact.regions import unchecked
from runner.lora.peft_folder import their_module
from runner.models.describe import Layers, ModelTransform
from runner.nn.batch import Batch
from runner.nn.dropout import Dropout
from runner.nn.linear import parallel_linear


class AdapterDropout(Dropout):
    """A linear layer isn't given the batch, so `precompute` notes whose samples come next."""

    def __init__(self, p: float, mesh: Mesh, weight: Placement) -> None:
        super().__init__(p, mesh)
        self.weight_placement = weight
        self.samples = Batch({})

    def precompute(self, batch: Batch) -> None:
        if self.training:
            self.samples = Batch({"sample_ids": batch.fields["sample_ids"]})
            self.samples.part = batch.part

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not self.training:
            return x
        if x.dim() != 3 or len(x) != len(self.samples.fields["sample_ids"]):
            raise InputError(
                "model.lora.dropout needs inputs of [batch, sequence, features], but a layer with "
                f"an adapter got {list(x.shape)}"
            )
        if self.mesh.exact_slices is None:
            return super().forward(x, self.samples)
        with unchecked():  # the view isn't marked as split, which `_elements` takes care of
            return super().forward(x.view_as(x), self.samples)

    def _elements(self, x: Tensor, batch: Batch) -> Tensor:
        weight = self.weight_placement
        if weight.split_dim != 1:
            return super()._elements(x, batch)
        # A row-parallel layer's input has some of the features of all the rank's tokens.
        own, device = weight.box[1], x.device
        tokens = batch.indices_of(x)
        features = torch.arange(own.start, own.stop, device=device)
        return (tokens[:, None] * weight.shape[1] + features).flatten().int()


def pass_batch_to_dropout(layer: nn.Module) -> None:
    """Have each call of `layer` start with `precompute`, as that of a compiled layer does."""
    dropouts = [module for module in layer.modules() if isinstance(module, AdapterDropout)]

    def precompute(_: nn.Module, inputs: Sequence[Any]) -> None:
        if not torch.compiler.is_compiling():
            for dropout in dropouts:
                dropout.precompute(inputs[1])

    if dropouts:
        layer.register_forward_pre_hook(precompute)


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
        place(tensor.requires_grad_(False), replace(placement_of(tensor), frozen_base=True))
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
        placement = replace(
            like, shape=shape, box=box, cast_to_compute_dtype=False, frozen_base=False
        )
    else:
        placement = Placement(shape, box)
    factor = nn.Parameter(torch.empty([len(part) for part in box], device="meta"))
    place(factor, replace(placement, initial=initial, hidden=True))
    return factor


class TokenTable(nn.Module):
    """What the embedding and the head share: a weight with a row for each token."""

    mesh: Mesh
    weight: nn.Parameter
    lora_tokens: nn.Parameter
    token_ids: Tensor  # `trained_tokens`, on the device
    trained_tokens: Sequence[int] = ()  # in ascending order

    def embedding_offsets(self, tokens: Tensor) -> Tensor:
        """What the trained rows add to the vectors of `tokens`."""
        is_token = own_positions(tokens, self.mesh)[..., None] == self.token_ids
        return is_token.to(self.lora_tokens.dtype) @ self.lora_tokens

    def logit_offsets(self, x: Tensor) -> Tensor:
        """What they add to their tokens' logits. The result has entered the tp region."""
        offsets = copy_to_tp_region(F.linear(x, self.lora_tokens.to(x.dtype)), self.mesh)
        if self.mesh.exact_slices and self.mesh.tp.size > 1 and offsets.requires_grad:
            # Only one rank has a gradient for each token, so this sum is exact.
            offsets.register_hook(lambda grad: self.mesh.tp.all_reduce_(grad.clone()))
        return offsets

    def trained_among(self, ids: range) -> tuple[slice, Tensor]:
        """Which of `trained_tokens` are in `ids`, and at which places there."""
        own = slice(*(bisect.bisect_left(self.trained_tokens, i) for i in (ids.start, ids.stop)))
        return own, self.token_ids[own] - ids.start


def token_tables(layers: Iterable[nn.Module], vocab_size: int) -> list[TokenTable]:
    """The tables over the vocabulary, but for those tied to another kind of module."""
    modules = [module for layer in layers for module in layer.modules()]
    elsewhere = {p for m in modules if not isinstance(m, TokenTable) for p in m.parameters(False)}
    tables = (m for m in modules if isinstance(m, TokenTable) and m.weight not in elsewhere)
    return [table for table in tables if placement_of(table.weight).shape[0] == vocab_size]


def add_token_rows(layers: Iterable[nn.Module], tokens: Sequence[int], vocab_size: int) -> None:
    """Let the rows of `tokens` learn. Tables with one weight share them."""
    if max(tokens) >= vocab_size:
        raise InputError(
            f"model.lora.tokens has {max(tokens)}, but the model's ids end at {vocab_size - 1}"
        )
    if not (tables := token_tables(layers, vocab_size)):
        raise InputError(
            "model.lora.tokens needs a VocabParallelEmbedding or a VocabParallelHead whose weight "
            "no other kind of layer shares"
        )
    shared: dict[Tensor, nn.Parameter] = {}
    for table in tables:
        rows = parameter(len(tokens), placement_of(table.weight).shape[1], initial=Initial())
        table.lora_tokens, table.trained_tokens = shared.setdefault(table.weight, rows), tokens
        table.register_buffer("token_ids", torch.tensor(tokens), persistent=False)


def add_lora(layers: Layers, config: Config) -> None:
    if config.model.lora.rank:
        add_adapters(layers, config.model.lora, functools.partial(their_module, config.model))
        if tokens := config.model.lora.token_ids:
            add_token_rows(layers.values(), tokens, config.model.vocabulary)


LORA = ModelTransform(add_lora)
