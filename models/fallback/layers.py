"""The three layers of a model that runs the `forward` of its class in `transformers`.

    embedding   holds the table of tokens, and passes the ids on
    model       the class's own forward, which calls that table and the head's through stand-ins
    head        holds the output projection, and computes the loss

As built, they assume nothing but that the model is causal. `Shortcuts` lists the faster ways, each
of which `job/fallback_check.py` turns on once it has seen that it changes no result.
"""

import collections
import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.models.fallback.building import bare_model, base_name, blocks_of, tables_of, text_part
from runner.models.fallback.cache import CacheView, row_by_row
from runner.models.fallback.configs import position_limit, rope_changes_after, size_in
from runner.models.fallback.parallel import parallelize
from runner.models.fallback.stand_ins import Projection, look_up_in, project_by
from runner.nn.batch import IGNORE, Batch
from runner.nn.head import VocabParallelHead
from runner.nn.layer import Layer, weight_count
from runner.nn.layers import VocabParallelEmbedding
from runner.pipeline.objective import Readout
from runner.pipeline.own_forward import OwnForward

# Modules that only run with an encoder's output. Weight decay must not shrink them.
CROSS_ATTENTION = re.compile(r"encoder_attn|cross_?att(entio)?n", re.IGNORECASE)


@dataclass
class Shortcuts:
    # The model does nothing to its logits but scale them by this, and perhaps cap them. So the
    # head can fuse its projection with the loss. Otherwise the model gives all of its logits.
    logit_scale: float | None = None
    # It keeps documents apart by their positions. Otherwise each gets a padded row of its own.
    packs: bool = False
    # Which cache it decodes with (see `cache.py`). Without one, each step runs the whole text.
    cache: Literal["ours", "its own"] | None = None


def fallback_layers(config: ModelConfig, mesh: Mesh) -> dict[str, nn.Module]:
    network, shortcuts = bare_model(config), Shortcuts()
    if config.positions > (limit := position_limit(network.config) or config.positions):
        raise InputError(
            f"transformers' {type(network).__name__} takes at most {limit} positions; try "
            f"model.max_positions={limit}, and a data.seq_len within that"
        )
    their_embedding, their_projection = tables_of(network)
    embedding = TableOfTokens(their_embedding.num_embeddings, their_embedding.embedding_dim, mesh)
    head = FallbackHead(
        their_projection.out_features, their_projection.in_features, mesh, shortcuts
    )
    if their_projection.weight is their_embedding.weight:
        head.output.weight = embedding.tokens.weight
    look_up_in(their_embedding, embedding.tokens)
    projection = project_by(network, their_projection, head.output)
    blocks = blocks_of(network)
    parallelize(network, blocks, mesh)
    _freeze_what_text_never_reaches(network, projection)
    _declare_costs(network)
    body = TheirForward(network, blocks, projection, shortcuts)
    return {"embedding": embedding, base_name(network): body, "head": head}


class TableOfTokens(Layer):
    def __init__(self, vocab_size: int, hidden: int, mesh: Mesh) -> None:
        super().__init__()
        self.tokens = VocabParallelEmbedding(vocab_size, hidden, mesh)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        return tokens


class TheirForward(OwnForward):
    """Gives the logits or, with `Shortcuts.logit_scale`, the output projection's input.

    Its submodules are those of the network's base model, so parameters keep their names.
    """

    network: Any
    tail: Projection

    def __init__(
        self, network: Any, blocks: list[nn.Module], projection: Projection, shortcuts: Shortcuts
    ) -> None:
        super().__init__()
        # Sharing these tables makes the base model's own tensors this layer's, wherever they move.
        base = network.get_submodule(base_name(network))
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[name] = vars(base)[name]
        for name, child in (*base.named_children(), *network.named_children()):
            if child is not base and self._modules.setdefault(name, child) is not child:
                raise InputError(f"transformers' {type(network).__name__} has two {name}")
        # As plain attributes they would become submodules, and give each parameter a second name.
        vars(self).update(network=network, inner_blocks=blocks, tail=projection)
        self.shortcuts, self.class_name = shortcuts, type(network).__name__
        self.can_recompute = network.supports_gradient_checkpointing
        self._their_modules = [m for m in network.modules() if not isinstance(m, Layer)]
        self._cache_owners: dict[int, nn.Module] = collections.defaultdict(nn.Module)
        self._arguments = inspect.signature(network.forward).parameters
        self._balance_loss = _balance_loss_of(network)
        self.statistics = ["moe/balance_loss"] if self._balance_loss else []

    def train(self, mode: bool = True) -> Self:
        """The network's own modules stay in evaluation mode, which turns its dropout off."""
        super().train(mode)
        for module in self._their_modules:
            module.training = False
        return self

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        if batch.cache is not None:
            return self._decode(tokens, batch)
        if "mask" in batch.fields:
            raise InputError(f"transformers' {self.class_name} can't take a sample's own mask")
        if "documents" not in batch.fields:
            return self._run(tokens, batch, **self._given_positions(batch))
        starts = F.pad(batch.fields["documents"].diff() != 0, (1, 0), value=True)
        indices = torch.arange(tokens.size(1), device=tokens.device)
        positions = indices - (indices * starts).cummax(1).values
        if self.shortcuts.packs:
            return self._run(tokens, batch, position_ids=positions)
        rows = starts.flatten().cumsum(0).view_as(tokens) - 1
        shape = int(rows[-1, -1]) + 1, int(positions.max()) + 1

        def in_rows(x: Tensor, padding: int) -> Tensor:
            return x.new_full(shape, padding).index_put_((rows, positions), x)

        labels = None if batch.labels is None else in_rows(batch.labels, IGNORE)
        return self._run(in_rows(tokens, 0), batch.with_fields(labels=labels))[rows, positions]

    def call(self, tokens: Tensor, project: Callable[[Tensor], Tensor], **arguments: Any) -> Any:
        """The network's own output, if `project` takes the place of its output projection."""
        self.tail.project = project
        try:
            defaults = {"use_cache": False, "return_dict": True}
            return self.network(input_ids=tokens, **defaults | arguments)
        finally:
            del self.tail.project

    def _result(self, tokens: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
        """What this layer passes on, and the network's whole output."""
        inputs: list[Tensor] = []

        def leave_to_head(x: Tensor) -> Tensor:
            inputs.append(x)
            return x[..., :0]

        is_fused = self.shortcuts.logit_scale is not None
        output = self.call(tokens, leave_to_head if is_fused else self.tail.logits, **arguments)
        return inputs[0] if is_fused else output.logits, output

    def _run(self, tokens: Tensor, batch: Batch, **arguments: Any) -> Tensor:
        result, output = self._result(tokens, **arguments)
        if self.statistics and self.training and batch.labels is not None:
            self._balance(output.router_logits, batch.labels != IGNORE, batch)
        return result

    def _decode(self, tokens: Tensor, batch: Batch) -> Tensor:
        if self.shortcuts.cache == "its own":
            return row_by_row(self._result, batch, self, rope_changes_after(self.network.config))
        if self.shortcuts.cache is None:
            return self._run(tokens, batch)
        view = CacheView(batch, self._cache_owners, len(self.inner_blocks))
        arguments = {"cache": view, "use_cache": True, "attention_mask": view.attention_mask}
        if "position_ids" in self._arguments:
            arguments["position_ids"] = batch.positions.expand_as(tokens)
        return self._run(tokens, batch, **arguments)

    def _given_positions(self, batch: Batch) -> dict[str, Tensor]:
        """A model that ignores `position_ids`, or counts them from elsewhere, can't take any."""
        if (positions := batch.fields.get("positions")) is None:
            return {}
        if self.shortcuts.packs:
            return {"position_ids": positions}
        differ = positions != torch.arange(positions.size(1), device=positions.device)
        if (differ if batch.labels is None else differ & (batch.labels != IGNORE)).any():
            raise InputError(f"transformers' {self.class_name} can't take a sample's own positions")
        return {}

    def _balance(self, router_logits: tuple[Tensor, ...], valid: Tensor, batch: Batch) -> None:
        """The model's own balancing loss, for each row alone, so that no layout changes it."""
        config = self.network.config.get_text_config()
        loss_of = self._balance_loss
        sizes = self.network.num_experts, self.network.num_experts_per_tok
        by_layer = [x.view(*valid.shape, -1) for x in router_logits if x is not None]
        masks = valid | ~valid.any(1, keepdim=True)  # a row without labels has the weight zero
        total = sum(
            loss_of(tuple(x[row] for x in by_layer), *sizes, masks[row, None]) * valid[row].sum()
            for row in range(len(valid))
        )
        batch.add_loss(total * config.router_aux_loss_coef)
        batch.record("moe/balance_loss", total / sizes[1])


class FallbackHead(Layer):
    takes_readout = True

    def __init__(self, vocab_size: int, hidden: int, mesh: Mesh, shortcuts: Shortcuts) -> None:
        super().__init__()
        self.output, self.shortcuts = VocabParallelHead(vocab_size, hidden, mesh), shortcuts

    @property
    def gets_logits(self) -> bool:
        return self.shortcuts.logit_scale is None

    def forward(self, x: Tensor, batch: Batch, readout: Readout | None = None) -> Tensor:
        scale = self.shortcuts.logit_scale
        output: Any = _of_logits if self.gets_logits else self.output
        x = x if scale in (None, 1) else x * scale
        return output(x, batch.labels, batch) if readout is None else readout(output, x)


def _of_logits(
    logits: Tensor,
    labels: Tensor | None,
    batch: Batch,
    log_probs: bool = False,
    temperature: float = 1.0,
) -> Tensor:
    """What `VocabParallelHead` computes, from logits that exist already."""
    if labels is None:
        return logits.float()
    scores = logits.float() if temperature == 1 else logits.float() / temperature
    flat = scores.flatten(0, 1), labels.flatten()
    losses = F.cross_entropy(*flat, ignore_index=IGNORE, reduction="none")
    return -losses.view_as(labels) if log_probs else losses.sum()


def _balance_loss_of(network: Any) -> Any:
    """The function of the class's balancing loss, if it has one and its config asks for it."""
    is_asked_for = getattr(network.config.get_text_config(), "output_router_logits", False)
    modeling = sys.modules[type(network).__module__]
    return getattr(modeling, "load_balancing_loss_func", None) if is_asked_for else None


def _freeze_what_text_never_reaches(network: nn.Module, projection: nn.Module) -> None:
    """Such as a vision tower. It is saved and exported as it came."""
    reached = {*text_part(network).parameters(), *projection.parameters()}
    for path, module in network.named_modules():
        if CROSS_ATTENTION.search(f"{path} {type(module).__name__}"):
            reached -= set(module.parameters())
    for parameter in set(network.parameters()) - reached:
        parameter.requires_grad_(False)


def _declare_costs(network: Any) -> None:
    """For the FLOPs: attention also multiplies keys and values, and few experts see a token."""
    heads = size_in(network.config, "num_attention_heads")
    top_k = size_in(network.config, "num_experts_per_tok")
    for path, module in network.named_modules():
        if top_k and path.endswith("experts") and (experts := getattr(module, "num_experts", 0)):
            module.cost = weight_count(module) * top_k / experts
        elif heads and getattr(module, "is_causal", False) and hasattr(module, "head_dim"):
            width = heads * module.head_dim
            module.cost = functools.partial(_attention_cost, weight_count(module), width)


def _attention_cost(weights: int, width: int, length: int) -> int:
    return weights + 2 * width * length
