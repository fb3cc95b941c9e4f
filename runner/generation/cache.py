"""The keys and values that attention has computed so far."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from runner.generation.steps import Step

POSITIONS_AT_A_TIME = 64


class Cache:
    """Each sequence has a seat, in which slot j holds position j.

    The taken seats are consecutive, so attention reads a view of them, and nothing is copied.
    """

    def __init__(self) -> None:
        self._own: dict[nn.Module, Tensor] = {}  # [key or value, seats, heads, positions, head]
        self._sources: dict[nn.Module, Tensor] = {}  # the same, for cross-attention
        self._slot_count = self._positions = 0

    @property
    def used(self) -> bool:
        return bool(self._own)

    def prepare(self, step: Step, positions: Tensor) -> None:
        """Get ready for `step`, whose tokens are at `positions`, [rows, new]."""
        self._rows = slice(step.first_slot, step.first_slot + len(step.rows))
        self._slots = positions[:, None, :, None]
        self._length = max(row.start for row in step.rows) + positions.size(1)
        self._source_length = max(row.source_length for row in step.rows)
        self._prefill = all(row.start == 0 for row in step.rows)
        for store in self._stores():
            for old, new in step.moves:
                store[:, new] = store[:, old]
        if self._rows.stop > self._slot_count or step.positions > self._positions:
            self._resize(self._rows.stop, step.positions)
        if self._prefill:  # a mask hides what the seat held before, unless that is a NaN
            for store in self._stores():
                store[:, self._rows] = 0

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._slots_in(self._own, layer, key)
        slots = self._slots.expand_as(key)
        keys.scatter_(2, slots, key)
        values.scatter_(2, slots, value.to(key.dtype))
        return keys[:, :, : self._length], values[:, :, : self._length]

    def remember(
        self, layer: nn.Module, compute: Callable[[], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        if self._prefill:
            key, value = compute()
            keys, values = self._slots_in(self._sources, layer, key)[..., : key.size(2), :]
            return keys.copy_(key), values.copy_(value)
        keys, values = self._sources[layer][:, self._rows, :, : self._source_length]
        return keys, values

    def _stores(self) -> Iterator[Tensor]:
        yield from self._own.values()
        yield from self._sources.values()

    def _slots_in(self, stores: dict[nn.Module, Tensor], layer: nn.Module, like: Tensor) -> Tensor:
        if layer not in stores:
            stores[layer] = self._empty(like)
        return stores[layer][:, self._rows]

    def _empty(self, like: Tensor) -> Tensor:
        return like.new_zeros(2, self._slot_count, like.size(-3), self._positions, like.size(-1))

    def _resize(self, slots: int, positions: int) -> None:
        """Fit what is needed now, so that growing one way gives back what the other way spares."""
        self._slot_count = 1 << (slots - 1).bit_length()
        self._positions = -(-positions // POSITIONS_AT_A_TIME) * POSITIONS_AT_A_TIME
        for stores in (self._own, self._sources):
            for layer, old in stores.items():
                kept = old[:, : self._slot_count, :, : self._positions]
                stores[layer] = self._empty(old)
                stores[layer][:, : kept.size(1), :, : kept.size(3)] = kept
