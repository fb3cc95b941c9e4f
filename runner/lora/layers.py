"""LoRA as a model transform: a frozen linear layer computes `x @ (W + scale * B @ A).T`.

                      lora_A [rank, inputs]    lora_B [outputs, rank]
    column-parallel   replicated               split like W
    row-parallel      split like W             replicated

The split factor goes through `parallel_linear`, and the replicated one is multiplied outside the
tensor-parallel region. So only `rank` features a token cross between ranks. `lora_tokens`
[tokens, hidden] is added to a few rows of the embedding and the head, as PEFT's
`trainable_token_indices`. All three are kept in fp32, and cast at each use.
"""

import bisect
import contextlib
import fnmatch
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.request import suggest
from runner.config.schema import Config
from runner.data.preprocessing.corpus import Corpus
from runner.distributed.collectives import copy_to_tp_region, own_positions, reduce_from_tp_region
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import Placement, parameter, place, placement_of
from runner.errors import InputError
from runner.lora.peft_folder import their_module
from runner.models.describe import Layers, ModelTransform, describe, named_modules
from runner.nn.batch import Batch
from runner.nn.dropout import Dropout
from runner.nn.layers import LinearOperator, ParallelLinear, TokenTable, Wrapper
from runner.nn.linear import parallel_linear
from runner.tokenizers.chat_template import ChatTemplate
from runner.tokenizers.messages import Conversation
from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TRAINED = ("lora_A", "lora_B", "lora_tokens")


def add_lora(layers: Layers, config: Config) -> None:
    """Freeze every parameter, and add the adapters and the token rows that `model.lora` names."""
    if not config.model.lora.rank:
        return
    freeze_base(layers, config)
    _add_adapters(layers, config)
    if tokens := config.model.lora.token_ids:
        _add_token_rows(layers.values(), tokens, config.model.vocabulary)


def freeze_base(layers: Layers, config: Config) -> None:
    for tensor in (tensor for layer in layers.values() for tensor in layer.parameters()):
        place(tensor.requires_grad_(False), replace(placement_of(tensor), frozen_base=True))


LORA, BASE_ALONE = ModelTransform(add_lora), ModelTransform(freeze_base)


class AdaptedLinear(ParallelLinear):
    """For type checkers alone: the attributes that `add_lora` gives each of its targets."""

    operator: "LoraOperator"
    lora_A: nn.Parameter
    lora_B: nn.Parameter
    lora_dropout: "AdapterDropout | None"


def is_adapted(module: nn.Module) -> TypeGuard[AdaptedLinear]:
    return "lora_A" in module._parameters and isinstance(module, ParallelLinear)


def is_adapter(name: str) -> bool:
    return name.rpartition(".")[2] in TRAINED


@dataclass(frozen=True)
class LoraOperator(LinearOperator):
    """Adds the adapters' outputs to those of the `base` operator."""

    base: LinearOperator
    scale: float

    def column(self, layers: Sequence[ParallelLinear], x: Tensor, bias: Tensor | None) -> Tensor:
        """The As are stacked and the Bs form a block-diagonal matrix. So however many layers there
        are, this takes two matmuls and the collectives of one. With dropout, each A has its own
        input."""
        y = self.base.column(layers, x, bias)
        factors: list[Tensor] = []
        inputs = []
        for layer in layers:
            if is_adapted(layer) and not any(layer.lora_A is a for a in factors):
                factors.append(layer.lora_A)
                inputs.append(_adapter_input(x, layer))
        if not factors:
            return y
        if inputs[0] is x:
            stacked = factors[0] if len(factors) == 1 else torch.cat(factors)
            low_rank = F.linear(x, stacked.to(x.dtype))
        else:
            pairs = zip(inputs, factors, strict=True)
            low_rank = torch.cat([F.linear(own, a.to(x.dtype)) for own, a in pairs], -1)
        low_rank, mesh = low_rank * self.scale, layers[0].mesh
        blocks = [_block_row(layer, factors) for layer in layers]
        weights = [layer.weight for layer in layers]
        return y + parallel_linear(low_rank, blocks, None, mesh, row=False, placed_like=weights)

    def row(self, layer: ParallelLinear, x: Tensor) -> Tensor:
        y = self.base.row(layer, x)
        if not is_adapted(layer):
            return y
        x = _adapter_input(x, layer)
        low_rank = parallel_linear(x, [layer.lora_A], None, layer.mesh, row=True) * self.scale
        return y + F.linear(low_rank, layer.lora_B.to(x.dtype))

    def matrix(self, layer: ParallelLinear) -> Tensor | None:
        base = self.base.matrix(layer)
        if base is None or not is_adapted(layer):
            return base
        return base + self.scale * (layer.lora_B @ layer.lora_A)

    def for_decoding(self, wrap: Wrapper, dtype: torch.dtype) -> LinearOperator:
        """A sum with the weight in half precision would round most of an adapter away."""
        if dtype == torch.float32:
            return wrap(_DecodingLora(self.base, self.scale))
        return _DecodingLora(self.base.for_decoding(wrap, dtype), self.scale)


@dataclass(frozen=True)
class _DecodingLora(LoraOperator):
    """Joins and casts the factors only once, which leaves two kernels for each token."""

    joined: dict[tuple[ParallelLinear, ...], tuple[Tensor, ...]] = field(default_factory=dict)

    def column(self, layers: Sequence[ParallelLinear], x: Tensor, bias: Tensor | None) -> Tensor:
        return self._adapted(self.base.column(layers, x, bias), tuple(layers), x, row=False)

    def row(self, layer: ParallelLinear, x: Tensor) -> Tensor:
        return self._adapted(self.base.row(layer, x), (layer,), x, row=True)

    def _adapted(
        self, y: Tensor, layers: tuple[ParallelLinear, ...], x: Tensor, *, row: bool
    ) -> Tensor:
        with torch._C.DisableTorchFunction():  # a CPU's autocast would convert the factors again
            if layers not in self.joined:
                self.joined[layers] = _joined_factors(layers, x)
            if not self.joined[layers]:
                return y
            a, b = self.joined[layers]
            low_rank = F.linear(x.to(a.dtype), a)
            low_rank = reduce_from_tp_region(low_rank, layers[0].mesh) if row else low_rank
            terms = y.reshape(-1, len(b)).to(a.dtype), low_rank.view(-1, len(a)), b.T
            return torch.addmm(*terms, alpha=self.scale).to(y.dtype).view(y.shape)


class AdapterDropout(Dropout):
    """PEFT's `lora_dropout`, with masks that no layout changes.

    A linear layer isn't given the batch, so `precompute` notes whose samples come next.
    """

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
        return self.mesh.numerics.self_sliced(self._drop, x, self.samples)

    def _elements(self, x: Tensor, batch: Batch) -> Tensor:
        weight = self.weight_placement
        if weight.split_dim != 1:
            return super()._elements(x, batch)
        # A row-parallel layer's input has some of the features of all the rank's tokens.
        own, device = weight.box[1], x.device
        tokens = batch.indices_of(x)
        features = torch.arange(own.start, own.stop, device=device)
        return (tokens[:, None] * weight.shape[1] + features).flatten().int()


class TokenRows(nn.Module):
    """The `RowOffsets` of a table that has `lora_tokens`, a row for each of `tokens`."""

    ids: Tensor  # `tokens`, on the device

    def __init__(self, tokens: Sequence[int]) -> None:
        super().__init__()
        self.tokens = tokens  # in ascending order
        self.register_buffer("ids", torch.tensor(tokens), persistent=False)

    def of_tokens(self, table: Any, tokens: Tensor) -> Tensor:
        rows: Tensor = table.lora_tokens
        return (own_positions(tokens, table.mesh)[..., None] == self.ids).to(rows.dtype) @ rows

    def of_logits(self, table: Any, x: Tensor) -> Tensor:
        # Only one rank has a gradient for each token, so their sum is the same in any order.
        return copy_to_tp_region(F.linear(x, table.lora_tokens.to(x.dtype)), table.mesh)

    def among(self, ids: range) -> tuple[slice, Tensor]:
        own = slice(*(bisect.bisect_left(self.tokens, i) for i in (ids.start, ids.stop)))
        return own, self.ids[own] - ids.start


def token_tables(layers: Iterable[nn.Module], vocab_size: int) -> list[TokenTable]:
    """The tables over the vocabulary, but for those tied to another kind of module."""
    modules = [module for layer in layers for module in layer.modules()]
    elsewhere = {p for m in modules if not isinstance(m, TokenTable) for p in m.parameters(False)}
    tables = (m for m in modules if isinstance(m, TokenTable) and m.weight not in elsewhere)
    return [table for table in tables if placement_of(table.weight).shape[0] == vocab_size]


def automatic_tokens(config: Config, tokenizer: Tokenizer, corpus: Corpus | None) -> list[int]:
    """`model.lora.tokens=auto`: the chat template's tokens, if the run trains on conversations.

    A base may never have seen them. Their rows are then much alike, and no adapter can make it end
    a turn.
    """
    if not (config.purpose.optimizes and corpus and corpus.has_conversations):
        return []
    size = config.model.vocabulary
    if not token_tables(describe(config).values(), size):
        return []
    ids = [token for token in template_tokens(tokenizer) if token < size]
    log.info("LoRA also trains the rows of %s", " ".join(map(tokenizer.token_text, ids)))
    return ids


def template_tokens(tokenizer: Tokenizer) -> list[int]:
    """The added tokens that the chat template spells out, or writes in a short conversation."""
    template = ChatTemplate(tokenizer)
    source = json.dumps(tokenizer.settings["chat_template"], ensure_ascii=False)
    names = {name for name in tokenizer.control_tokens if re.search(r"\w", name)}
    added = {token: name for name in names if (token := tokenizer.token_id(name)) is not None}
    written = {token for token, name in added.items() if name in source}
    turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:]):
        with contextlib.suppress(InputError):  # some templates refuse a system turn
            written |= added.keys() & template.prompt(Conversation(messages))
    return sorted(written | {template.end_of_turn})


def _add_adapters(layers: Layers, config: Config) -> None:
    lora, modules = config.model.lora, dict(named_modules(layers))
    shared: dict[str, nn.Parameter] = {}  # by the name of the layer that they are one of in PEFT
    for name, layer in _targets(modules, lora.targets).items():
        weight = placement_of(layer.weight)
        initial = Initial(std=(3 * weight.shape[1]) ** -0.5)  # as of PEFT's Kaiming uniform
        first = _factor(layer.weight, 1, lora.rank, initial)
        target: Any = layer
        target.lora_A = shared.setdefault(their_module(config.model, name) or name, first)
        target.lora_B = _factor(layer.weight, 0, lora.rank, Initial())
        target.lora_dropout = (
            AdapterDropout(lora.dropout, layer.model_mesh, weight) if lora.dropout else None
        )
    for module in modules.values():  # one without an adapter may be joined with one that has it
        if isinstance(module, ParallelLinear):
            module.operator = LoraOperator(module.operator, lora.alpha / lora.rank)
    for root in layers.values():
        _pass_batch_to_dropout(root)


def _add_token_rows(layers: Iterable[nn.Module], tokens: Sequence[int], vocab_size: int) -> None:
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
        table.register_parameter("lora_tokens", shared.setdefault(table.weight, rows))
        table.row_offsets = TokenRows(tokens)


def _pass_batch_to_dropout(layer: nn.Module) -> None:
    """Have each call of `layer` start with `precompute`, as that of a compiled layer does."""
    dropouts = [module for module in layer.modules() if isinstance(module, AdapterDropout)]

    def precompute(_: nn.Module, inputs: Sequence[Any]) -> None:
        if not torch.compiler.is_compiling():
            for dropout in dropouts:
                dropout.precompute(inputs[1])

    if dropouts:
        layer.register_forward_pre_hook(precompute)


def _adapter_input(x: Tensor, layer: AdaptedLinear) -> Tensor:
    return x if layer.lora_dropout is None else layer.lora_dropout(x)


def _joined_factors(layers: Sequence[ParallelLinear], x: Tensor) -> tuple[Tensor, ...]:
    """Copies of the stacked As and the block-diagonal B, rounded like `x`, if there are any."""
    if not (factors := list(dict.fromkeys(m.lora_A for m in layers if is_adapted(m)))):
        return ()
    joined = torch.cat([*factors]), torch.cat([_block_row(layer, factors) for layer in layers])
    return tuple(m.to(x.dtype).to(torch.float32 if x.is_cpu else x.dtype) for m in joined)


def _block_row(layer: ParallelLinear, factors: Sequence[Tensor]) -> Tensor:
    """`layer`'s B, padded with zeros for the other layers' As among `factors`."""
    rank = factors[0].size(0)
    if not is_adapted(layer):
        return factors[0].new_zeros(layer.weight.size(0), rank * len(factors))
    if len(factors) == 1:
        return layer.lora_B
    before = [a is layer.lora_A for a in factors].index(True)
    return F.pad(layer.lora_B, (rank * before, rank * (len(factors) - 1 - before)))


def _targets(modules: Mapping[str, nn.Module], globs: Sequence[str]) -> dict[str, ParallelLinear]:
    linears = {name: m for name, m in modules.items() if isinstance(m, ParallelLinear)}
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
