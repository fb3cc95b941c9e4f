"""Two ways for a model of `transformers` to decode with a cache.

`CacheView` shows it our cache of keys and values as a `Cache` of theirs, and all rows decode in one
pass. Ours starts every row at index 0. Theirs has one length for all rows, with padding on the
left, and windows and ALiBi count on that. So a decode step reads each row shifted to the right:

    ours  a b c d        theirs  a b c d      attention_mask  1 1 1 1
          e f . .                . . e f                      0 0 1 1

A model that keeps anything else, such as a recurrence's state, decodes `row_by_row`, each with the
cache that the model makes for itself.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicLayer

from runner.kernels.host import to_device
from runner.nn.batch import Batch


class CacheView(Cache):
    """For one forward pass. `owners` has a module for each layer's index, as its key in ours."""

    def __init__(self, batch: Batch, owners: Mapping[int, nn.Module], layers: int) -> None:
        assert batch.cache is not None
        super().__init__(layers=[DynamicLayer() for _ in range(layers)])  # type: ignore[no-untyped-call]
        self._cache, self._owners, mask = batch.cache, owners, batch.fields.get("mask")
        self._earlier = 0 if mask is None else mask.size(-1) - batch.tokens.size(1)
        self._unshifted: Tensor | None = None  # [batch, keys]: where ours has each key
        self.attention_mask: Tensor | None = None
        visible = batch.cache.visible_keys(mask, None)
        if visible and min(visible) < (length := max(visible)):
            padding = to_device([[length - count] for count in visible], batch.tokens.device)
            shifted = torch.arange(length, device=padding.device) - padding
            self._unshifted, self.attention_mask = shifted.clamp(min=0), (shifted >= 0).long()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        new = key_states.to(value_states.dtype), value_states  # RoPE may have widened the keys
        keys, values = self._cache.extend(self._owners[layer_idx], *new)
        if self._unshifted is None:
            return keys, values
        index = self._unshifted[:, None, :, None]
        return keys.take_along_dim(index, 2), values.take_along_dim(index, 2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._earlier

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._earlier + query_length, 0


def row_by_row(
    run: Callable[..., tuple[Tensor, Any]], batch: Batch, owner: nn.Module, restart_after: float
) -> Tensor:
    """`run(tokens, **arguments)` gives a result for each token, and the model's own output.

    Not every class can continue its cache by several tokens, so such a row starts over. So does one
    that grows longer than `restart_after`.
    """
    assert batch.cache is not None
    results = []
    for row, length, kept in zip(
        batch.tokens, batch.cache.lengths, batch.cache.objects(owner), strict=True
    ):
        tokens = kept["tokens"] = torch.cat([kept.get("tokens", row[:0]), row[:length]])
        if length == 1 and len(tokens) not in (1, restart_after + 1):
            result, output = run(tokens[None, -1:], cache=kept["cache"], use_cache=True)
        else:
            result, output = run(tokens[None], use_cache=True)
        kept["cache"] = output.cache
        results.append(result[0, -length:])
    return nn.utils.rnn.pad_sequence(results, batch_first=True)
