"""The KV cache."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from runner.inference.steps import Step

POSITIONS_MULTIPLE = 64  # a slot's length is rounded up to this, so that it is seldom resized


class KvCache:
    """Each running sequence has a slot, which holds its keys and values for every position.

    The occupied slots are consecutive, so attention reads a view of them, and nothing is copied.
    A layer with a sliding window has a ring buffer instead, with position p at index p % window.
    """

    def __init__(self) -> None:
        # For each layer: [key or value, slots, heads, positions, head].
        self._self_attention: dict[nn.Module, Tensor] = {}
        self._cross_attention: dict[nn.Module, Tensor] = {}
        self._windows: dict[nn.Module, int] = {}
        self._slot_count = self._positions = 0
        self.mask: Tensor | None = None  # the step's, or None in a prefill, which is just causal

    @property
    def used(self) -> bool:
        return bool(self._self_attention)

    def prepare(self, step: Step, positions: Tensor) -> None:
        """Get ready for `step`, whose tokens are at `positions`, [rows, new]."""
        self._rows = slice(step.first_slot, step.first_slot + len(step.rows))
        self._new_positions = positions[:, None, :, None]
        self._length = max(row.start for row in step.rows) + positions.size(1)
        self._step_rows = step.rows
        self._source_length = max(row.source_length for row in step.rows)
        self._prefill = all(row.start == 0 for row in step.rows)
        self.mask = None
        if not self._prefill:
            self.mask = torch.arange(self._length, device=positions.device) <= self._new_positions
        for store in self._stores():
            for old, new in step.moves:
                store[:, new] = store[:, old]
        if self._rows.stop > self._slot_count or step.positions > self._positions:
            self._resize(self._rows.stop, step.positions)
        if self._prefill:  # a mask hides what the slot held before, unless that is a NaN
            for store in self._stores():
                store[:, self._rows] = 0

    def visible_keys(self, mask: Tensor | None, window: int | None) -> list[int] | None:
        if mask is None or mask is not self.mask or mask.size(2) > 1:
            return None
        return [min(row.start + 1, window or self._length) for row in self._step_rows]

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (
            self._slots_in(self._self_attention, layer, key).narrow(3, 0, self._length).unbind()
        )
        index = self._new_positions.expand_as(key)
        return keys.scatter_(2, index, key), values.scatter_(2, index, value.to(key.dtype))

    def extend_window(
        self, layer: nn.Module, key: Tensor, value: Tensor, mask: Tensor | None, window: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        self._windows[layer] = window
        ring = self._slots_in(self._self_attention, layer, key)
        if key.size(2) == 1 and not self._prefill:  # a decode step reads the ring in any order
            keys, values = ring[..., : self._length, :].unbind()
            index = (self._new_positions % window).expand_as(key)
            keys, values = keys.scatter_(2, index, key), values.scatter_(2, index, value.to(key))
            return keys, values, None if mask is None else mask[..., : keys.size(2)]
        # Prompts are prefilled together from their beginning, or alone in several chunks.
        (start,) = {row.start for row in self._step_rows}
        earlier = torch.arange(max(0, start - window + 1), start, device=key.device) % window
        new = torch.stack([key, value.to(key)])
        keys, values = torch.cat([ring.index_select(3, earlier), new], 3) if start else (key, value)
        for slot, row in enumerate(self._step_rows):  # without its padding
            first, stop = max(0, len(row.tokens) - window), len(row.tokens)
            index = self._new_positions[slot, 0, first:stop, 0] % window
            ring[:, slot].index_copy_(2, index, new[:, slot, :, first:stop])
        return keys, values, None if start else mask

    def remember(
        self, layer: nn.Module, compute: Callable[[], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        if self._prefill:
            key, value = compute()
            keys, values = self._slots_in(self._cross_attention, layer, key)[..., : key.size(2), :]
            return keys.copy_(key), values.copy_(value)
        keys, values = self._cross_attention[layer][:, self._rows, :, : self._source_length]
        return keys, values

    def _stores(self) -> Iterator[Tensor]:
        yield from self._self_attention.values()
        yield from self._cross_attention.values()

    def _slots_in(self, stores: dict[nn.Module, Tensor], layer: nn.Module, like: Tensor) -> Tensor:
        if layer not in stores:
            stores[layer] = self._empty(layer, like)
        return stores[layer][:, self._rows]

    def _empty(self, layer: nn.Module, like: Tensor) -> Tensor:
        positions = min(self._positions, self._windows.get(layer, self._positions))
        return like.new_zeros(2, self._slot_count, like.size(-3), positions, like.size(-1))

    def _resize(self, slots: int, positions: int) -> None:
        """Reallocate for the running batch. When one dimension grows, the other may shrink."""
        self._slot_count = 1 << (slots - 1).bit_length()
        self._positions = -(-positions // POSITIONS_MULTIPLE) * POSITIONS_MULTIPLE
        for stores in (self._self_attention, self._cross_attention):
            for layer, old in stores.items():
                kept = old[:, : self._slot_count, :, : self._positions]
                stores[layer] = self._empty(layer, old)
                stores[layer][:, : kept.size(1), :, : kept.size(3)] = kept
