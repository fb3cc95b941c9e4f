"""Training a few tokens' rows of a frozen embedding or head, as PEFT's `trainable_token_indices`.

`lora_tokens` [tokens, hidden] is added to the rows `token_ids` of the weight, and starts at zero.
Like LoRA's replicated factor, it is kept in fp32 and used outside the tensor-parallel region.
"""

import bisect
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.distributed.collectives import copy_to_tp_region, own_positions
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter, placement_of
from runner.errors import InputError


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
