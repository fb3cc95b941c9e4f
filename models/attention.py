"""Attention, with its heads split over the tensor-parallel ranks.

    x                   [batch, sequence, hidden]
    query, key, value   [batch, this rank's heads, sequence, head]
    prepare             changes queries and keys position by position, as RoPE does
    prepare_value       likewise for the values
    mix_positions       the attention itself, and the only step in which positions meet
    prepare_output      changes the heads' results, as a gate does
    out                 [batch, sequence, hidden], summed over tp

`mix_positions` takes the first of these kernels that applies:

    a decode step                       the cached keys, unmasked or up to each row's length
    a mask, or bidirectional attention  SDPA with that mask
    plain causal attention              SDPA with `is_causal`
    documents, a window or cp           `attend_causally`, which builds no mask
"""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from runner.config.model import ModelConfig
from runner.distributed.groups import Group
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.kernels.attention import attend
from runner.kernels.decode_attention import (
    attend_by_groups,
    attend_to_prefixes,
    suits_decode_kernel,
    suits_groups,
)
from runner.kernels.dropout_attention import attend_with_dropout
from runner.models.mlp import heads_linear, row_linear
from runner.models.norms import qk_norm
from runner.nn.batch import Batch, SequencePart
from runner.nn.context import attend_causally, attention_mask, whole_keys
from runner.nn.dropout import fork_rng_per_rank, next_seed
from runner.nn.layer import Layer, weight_count
from runner.nn.layers import ColumnParallelLinear, project

Hook = Callable[[Tensor, Tensor, Batch], Tensor]
HOOKS = ("prepare_value", "prepare_output")


class Attention(Layer):
    """Self-attention with grouped queries: causal, or else bidirectional."""

    def __init__(self, config: ModelConfig, mesh: Mesh, *, causal: bool = True) -> None:
        super().__init__()
        # Private, as users' subclasses may have attributes such as `window` of their own.
        self._causal, self._has_qk_norm = causal, bool(config.qk_norm)
        self._window = config.window  # a token sees itself and the `window - 1` before it
        self.mesh, self.dropout = mesh, config.attention_dropout
        self.head_size, self.width = config.head_width, config.heads * config.head_width
        self.scale = config.score_scale
        self._add_projections(config, mesh)
        # Each rank needs its own RNG stream, unless the numerics gives one to each slice.
        self._rng_ranks = Group() if mesh.numerics.layout_invariant else mesh.tp
        self._has_users_prepare = not type(self).prepare.__module__.startswith("runner.")

    def _add_projections(self, config: ModelConfig, mesh: Mesh) -> None:
        self.query = heads_linear(config.heads, config, mesh)
        self.key = heads_linear(config.key_heads, config, mesh)
        self.value = heads_linear(config.key_heads, config, mesh)
        self.out = row_linear(self.width, config, mesh)
        self.query_norm = qk_norm(config.heads, config, mesh)
        self.key_norm = qk_norm(config.key_heads, config, mesh)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        query, key, value = self._heads(x, self.query, self.key, self.value)
        if self._has_qk_norm and self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if self._has_users_prepare:
            query, key = query.clone(), key.clone()  # which a subclass may change in place
        query, key = self.prepare(query, key, batch)
        value = self.prepare_value(value, x, batch)
        if batch.cache is not None:  # it holds all of this rank's heads together
            mixed = self.mix_positions(query, key, value, batch)
        else:
            mixed = self.mesh.numerics.map_slices(self.mix_positions, query, key, value, batch)
        return self._output(self.prepare_output(mixed, x, batch))

    def prepare(self, query: Tensor, key: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """For subclasses: change the new queries and keys, [batch, heads, sequence, head]."""
        return query, key

    def prepare_value(self, value: Tensor, x: Tensor, batch: Batch) -> Tensor:
        """For subclasses: change the new values. `x` is the input of this module."""
        return value

    def prepare_output(self, mixed: Tensor, x: Tensor, batch: Batch) -> Tensor:
        """For subclasses: change the heads' results, before the output projection."""
        return mixed

    def append_hook(self, name: str, hook: Hook) -> None:
        """Have `hook` follow this module's own method `name`, which is one of `HOOKS`."""
        setattr(self, name, functools.partial(_in_turn, getattr(self, name), hook))

    def mix_positions(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """Attend, with the cache if the batch has one. Returns the shape of `query`."""
        if self._window and not self._causal:
            raise InputError(
                f"model.window={self._window} is for causal attention, but this model's is "
                "bidirectional; try model.window=null"
            )
        if (unshared := batch.fields.get("unshared")) is not None:  # see `objectives/rows.py`
            whole = (x.transpose(1, 2).index_select(1, unshared[0]) for x in (query, key, value))
            query, key, value = (x.transpose(1, 2) for x in whole)
            mixed = self.mix_positions(query, key, value, batch.with_fields(unshared=None))
            return (
                mixed.transpose(1, 2).index_select(1, batch.fields["reshared"][0]).transpose(1, 2)
            )
        documents = batch.documents_handle if self._causal else None
        mask = attention_mask(batch, self.mesh, causal=self._causal) if documents is None else None
        if batch.cache is not None and self._causal:
            visible = batch.cache.visible_keys(mask, self._window)
            if self._window:
                key, value, mask = batch.cache.extend_window(self, key, value, mask, self._window)
            else:
                key, value = batch.cache.extend(self, key, value)
            if visible and suits_groups(query, key):
                return attend_by_groups(query, key, value, visible, scale=self.scale)
            if visible and min(visible) == key.size(2):  # the mask hides nothing
                return self._sdpa(query, key, value, None, causal=False)
            if visible and suits_decode_kernel(key):
                return attend_to_prefixes(query, key, value, visible, scale=self.scale)
        if mask is not None or not self._causal:
            return self._attend_with_mask(query, key, value, mask, batch.part)
        is_whole = batch.part is None and query.size(2) == key.size(2)
        if is_whole and documents is None and key.size(2) <= (self._window or key.size(2)):
            return self._sdpa(query, key, value, None, causal=True)
        dropout = self.dropout if self.training else 0.0
        seed = next_seed(query.detach(), self._rng_ranks.rank) if dropout else None
        arguments = query, key, value, documents, dropout, seed
        return attend_causally(*arguments, self.scale, self._window, batch.part, self.mesh)

    def cost(self, length: int) -> float:
        return weight_count(self) + 2 * self.width * min(length, self._window or length)

    def _heads(self, x: Tensor, *layers: ColumnParallelLinear) -> list[Tensor]:
        sizes = (-1, self.head_size)  # the method `unflatten` breaks the compiler in half precision
        return [torch.unflatten(y, -1, sizes).transpose(1, 2) for y in project(x, *layers)]

    def _output(self, mixed: Tensor) -> Tensor:
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _attend_with_mask(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        part: SequencePart | None,
    ) -> Tensor:
        """SDPA under `mask`, which is narrowed to the window."""
        key, value = whole_keys(key, value, mask, part, self.mesh)
        if mask is not None and self._window and (keys := key.size(2)) > self._window:
            positions = torch.arange(keys, device=key.device)
            own = positions[-query.size(2) :] if part is None else part.indices
            band = own[:, None] - positions < self._window
            mask = mask & band if mask.dtype == torch.bool else mask.where(band, -torch.inf)
        return self._sdpa(query, key, value, mask, causal=False)

    def _sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, causal: bool
    ) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        ranks = self._rng_ranks
        if dropout and torch.compiler.is_compiling():
            seed = next_seed(query.detach(), ranks.rank)
            return attend_with_dropout(
                query, key, value, mask, dropout, seed, causal=causal, scale=self.scale
            )
        with fork_rng_per_rank(ranks, query.device) if dropout else contextlib.nullcontext():
            return attend(query, key, value, mask, dropout, causal=causal, scale=self.scale)


class CrossAttention(Attention):
    """Attention to an encoder's output. While decoding, its keys and values stay in the cache."""

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        def project_encoded() -> tuple[Tensor, Tensor]:
            key, value = self._heads(batch.fields["encoded"], self.key, self.value)
            return key, value

        (query,) = self._heads(x, self.query)
        cache = batch.cache
        key, value = project_encoded() if cache is None else cache.remember(self, project_encoded)
        return self._output(self._sdpa(query, key, value, batch.mask, causal=False))


def _in_turn(first: Hook, second: Hook, heads: Tensor, x: Tensor, batch: Batch) -> Tensor:
    """An fp32 parameter in a hook would otherwise widen half-precision heads."""
    return second(first(heads, x, batch), x, batch).to(heads.dtype)
