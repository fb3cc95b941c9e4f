"""DeepSeek's multi-head latent attention: all heads' keys and values come from one narrow latent.

    kv_down    x -> the latent, [batch, sequence, rank], and one rotary key that all heads share
    kv_up      the latent -> each head's plain key and its value
    query      x, or a latent of its own -> each head's plain features, then its rotary ones

Every tp rank computes the down-projections whole, and its own heads of the rest. The cache keeps
only the latent and the rotary key: for DeepSeek-V3 that is 576 numbers a token, in place of 40,960.

Training and prefill form the keys and values. A decode step moves `kv_up` to the other side of
each product instead, and attends to the cache as it is. With a head's key and value rows K and V:

    scores   query · (K latent)            = (Kᵀ query) · latent
    result   Σ probability × (V latent)    = V (Σ probability × latent)
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.config.model import ModelConfig
from runner.distributed.mesh import Mesh
from runner.models.mlp import row_linear
from runner.models.norms import RMSNorm
from runner.models.rope import RotaryAttention
from runner.nn.batch import Batch
from runner.nn.cache import DecodingCache
from runner.nn.layer import weight_count
from runner.nn.layers import ColumnParallelLinear, ReplicatedLinear, matrix_of

NORM_EPS = 1e-6  # of the latents. DeepSeek's models have it whatever their other norms have.


class LatentAttention(RotaryAttention):
    """`prepare` gets only the rotary features, and a key with a single head."""

    def _add_projections(self, config: ModelConfig, mesh: Mesh) -> None:
        self.sizes = sizes = config.latent_sizes
        heads, std, bias = config.heads, config.init_std, config.bias or config.qkv_bias
        self.width = heads * sizes.value
        self._products = heads * (self.head_size + sizes.value)  # for each query and key

        def down(width: int) -> ReplicatedLinear:
            return ReplicatedLinear(config.hidden, width, mesh, bias=bias, std=std)

        def norm(width: int) -> RMSNorm:
            return RMSNorm(config.model_copy(update={"hidden": width, "norm_eps": NORM_EPS}), mesh)

        def up(width: int, head: int, *, bias: bool = False) -> ColumnParallelLinear:
            return ColumnParallelLinear(width, heads * head, mesh, bias=bias, std=std)

        rank = config.latent.query_rank
        self.query_down = down(rank) if rank else None
        self.query_norm = norm(rank) if rank else None
        self.query = up(rank or config.hidden, self.head_size, bias=bias and not rank)
        self.kv_down = down(sizes.rank + sizes.rotary)
        self.kv_norm = norm(sizes.rank)
        self.kv_up = up(sizes.rank, sizes.plain + sizes.value)
        self.out = row_linear(self.width, config, mesh)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        sizes, numerics = self.sizes, self.mesh.numerics
        plain, rotary = self._queries(x).split([sizes.plain, sizes.rotary], -1)
        latent, shared_key = self.kv_down(x).split([sizes.rank, sizes.rotary], -1)
        latent, shared_key = self.kv_norm(latent), numerics.enter_region(shared_key)[:, None]
        if self._has_users_prepare:
            rotary, shared_key = rotary.clone(), shared_key.clone()
        rotary, shared_key = self.prepare(rotary, shared_key, batch)
        if batch.cache is not None and not self._needs_whole_values():
            mixed = self._attend_to_cache(plain, rotary, latent, shared_key, batch)
        else:
            key, value = self._keys_and_values(latent)
            inputs = plain, rotary, key, shared_key, self.prepare_value(value, x, batch), batch
            is_sliced = batch.cache is None  # a cache holds all of this rank's heads together
            mixed = numerics.map_slices(self._mix, *inputs) if is_sliced else self._mix(*inputs)
        return self._output(self.prepare_output(mixed, x, batch))

    def cost(self, length: int) -> float:
        return weight_count(self) + self._products * min(length, self._window or length)

    def _needs_whole_values(self) -> bool:
        """In the cache, as a user's code changes them or mixes them itself."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(LatentAttention, name)
            for name in ("prepare_value", "mix_positions")
        )

    def _queries(self, x: Tensor) -> Tensor:
        if self.query_down is not None and self.query_norm is not None:
            x = self.query_norm(self.query_down(x))
        return self._heads(x, self.query)[0]

    def _keys_and_values(self, latent: Tensor) -> list[Tensor]:
        """The keys' plain features and the values, [batch, this rank's heads, sequence, ...]."""
        widths = [self.sizes.plain, self.sizes.value]
        both = torch.unflatten(self.kv_up(latent), -1, (-1, sum(widths)))
        return [part.transpose(1, 2) for part in both.split(widths, -1)]

    def _mix(
        self,
        plain: Tensor,
        rotary: Tensor,
        key: Tensor,
        shared_key: Tensor,
        value: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Flash attention takes one width for all, on a CPU and on a GPU. With narrower values,
        PyTorch's CPU kernel would store every score. So the narrower side is padded with zeros."""
        width = max(self.head_size, self.sizes.value)
        shared_key = shared_key.expand(-1, key.size(1), -1, -1)
        query, key = _joined(width, plain, rotary), _joined(width, key, shared_key)
        return self.mix_positions(query, key, _joined(width, value), batch)[..., : self.sizes.value]

    def _attend_to_cache(
        self, plain: Tensor, rotary: Tensor, latent: Tensor, shared_key: Tensor, batch: Batch
    ) -> Tensor:
        assert batch.cache is not None
        sizes, visible = self.sizes, batch.cache.visible_keys(batch.mask, self._window)
        kept, mask = self._extend(batch.cache, latent[:, None], shared_key, batch.mask)
        if visible and (matrix := matrix_of(self.kv_up)) is not None:  # a decode step
            mask = None if min(visible) == kept.size(2) else mask
            return self._attend_to_latents(plain, rotary, kept, matrix, mask)
        latent, shared_key = kept.split([sizes.rank, sizes.rotary], -1)
        key, value = self._keys_and_values(latent[:, 0].contiguous())
        uncached = batch.with_fields(mask=mask)
        uncached.cache = None
        return self._mix(plain, rotary, key, shared_key, value, uncached)

    def _extend(
        self, cache: DecodingCache, latent: Tensor, shared_key: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """What the queries may see, [batch, 1, positions, rank + rotary], and the mask for it."""
        if not self._window:
            return cache.extend(self, torch.cat([latent, shared_key], -1))[0], mask
        latent, shared_key, mask = cache.extend_window(self, latent, shared_key, mask, self._window)
        return torch.cat([latent, shared_key], -1), mask

    def _attend_to_latents(
        self, plain: Tensor, rotary: Tensor, kept: Tensor, matrix: Tensor, mask: Tensor | None
    ) -> Tensor:
        """For one query a row. Its heads stand in as positions, so the cache is read only once."""
        sizes = self.sizes
        by_head = matrix.view(-1, sizes.plain + sizes.value, sizes.rank)
        for_keys, for_values = by_head.split([sizes.plain, sizes.value], 1)
        absorbed = torch.bmm(plain[:, :, 0].transpose(0, 1), for_keys).transpose(0, 1)
        query = torch.cat([absorbed, rotary[:, :, 0]], -1)[:, None]
        latents = self._sdpa(query, kept, kept, mask, causal=False)[:, 0, :, : sizes.rank]
        return torch.bmm(latents.transpose(0, 1), for_values.mT).transpose(0, 1)[:, :, None]


def _joined(width: int, *parts: Tensor) -> Tensor:
    """`parts` side by side and then zeros, up to `width`, with a token's heads together."""
    by_token = [part.transpose(1, 2) for part in parts]
    x = torch.cat(by_token, -1) if len(parts) > 1 else by_token[0]
    return (F.pad(x, (0, width - x.size(-1))) if x.size(-1) < width else x).transpose(1, 2)
