"""The decoding cache of one rank: what its layers keep of each running sequence.

Each sequence has a slot, which is its index in the first dimension of every buffer. The occupied
slots are consecutive, so attention reads a view of them, and nothing is copied. `nn/cache.py` has
the layers' side.

    extend, remember    [slots, heads, positions, width]
    extend_window       [slots, heads, window, width], a ring with position p at p % window
    recur               [slots, ...]
    objects             a list, with a dict for each slot

Before each forward pass, `prepare` applies the step's moves, grows the buffers if need be, and
clears the slots of sequences that begin. During the pass, a layer's first request allocates its
buffers. For example, when B of [A, B, C] has ended and D joins:

    Step([D's prompt], first_slot=2, moves=[(2, 1)])    C is copied to slot 1; D fills slot 2
    Step([A's token, C's, D's], first_slot=0)           each row appends at its own position

Rows that share a prefill run as one, and `fan_out` then gives each its own copy of the slot.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.inference.steps import Step
from runner.kernels.host import to_device
from runner.nn.cache import Tensors

POSITIONS_MULTIPLE = 64  # a slot's length is rounded up to this, so that it is seldom resized


class SlotCache:
    """Implements `DecodingCache`."""

    def __init__(self) -> None:
        self._by_position: dict[nn.Module, list[Tensor]] = {}
        self._states: dict[nn.Module, list[Tensor]] = {}
        self._objects: dict[int, dict[nn.Module, dict[str, Any]]] = {}  # by slot, and by layer
        self._windows: dict[nn.Module, int] = {}
        self._slot_count = self._positions = 0
        self.mask: Tensor | None = None  # the step's, or None in a prefill, which is just causal

    @property
    def used(self) -> bool:
        return bool(self._by_position or self._states or any(self._objects.values()))

    def prepare(self, step: Step, positions: Tensor) -> None:
        """Get ready for `step`, whose tokens are at `positions`, [rows, new]."""
        rows = step.read_rows
        self.lengths = [len(row.tokens) for row in rows]
        self._starts = [row.start for row in rows]
        self._slots = slice(step.first_slot, step.first_slot + len(rows))
        self._new_positions = positions[:, None, :, None]
        self._indices: dict[tuple[torch.Size, int | None], Tensor] = {}  # which layers share
        self._length = max(self._starts) + positions.size(1)
        self._source_length = max([row.source_length for row in rows])
        self._prefill = not any(self._starts)
        self.mask = None
        if not self._prefill:
            self.mask = torch.arange(self._length, device=positions.device) <= self._new_positions
        origins: dict[int, int] = {}
        for old, new in step.moves:  # a sequence may have moved more than once
            origins[new] = origins.pop(old, old)
            self._objects[new] = self._objects.pop(old, {})
        self._copy_slots(origins)
        kept = self._slots.start if self._prefill else self._slots.stop
        self._objects = {slot: own for slot, own in self._objects.items() if slot < kept}
        slots = step.first_slot + len(step.rows)
        if slots > self._slot_count or step.positions > self._positions:
            self._resize(slots, step.positions)
        if self._prefill:  # a mask hides what the slot held before, unless that is a NaN
            for buffer in self._buffers():
                buffer[self._slots] = 0

    def fan_out(self, step: Step) -> None:
        """After the last chunk of a shared prefill, give each of `step`'s rows its own slot."""
        first = step.first_slot
        origins = {first + row: first + read for row, read in enumerate(step.shared) if row != read}
        self._copy_slots(origins)
        kept = {slot: own for slot, own in self._objects.items() if own}
        self._objects |= {new: _copied(kept[old]) for new, old in origins.items() if old in kept}

    def extend(self, layer: nn.Module, *new: Tensor) -> Tensors:
        return self._append(layer, new, None)

    def extend_window(
        self, layer: nn.Module, key: Tensor, value: Tensor, mask: Tensor | None, window: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        self._windows[layer] = window
        if key.size(2) == 1 and not self._prefill:  # a decode step reads the ring in any order
            keys, values = self._append(layer, (key, value), window)
            return keys, values, None if mask is None else mask[..., : keys.size(2)]
        # Prompts are prefilled together from their beginning, or alone in several chunks.
        (start,) = set(self._starts)
        rings = [buffer[self._slots] for buffer in self._allocated(layer, (key, value))]
        pairs = list(zip(rings, (key, value.to(key)), strict=True))
        if start:
            earlier = torch.arange(max(0, start - window + 1), start, device=key.device) % window
            key, value = (torch.cat([ring.index_select(2, earlier), x], 2) for ring, x in pairs)
        for row, stop in enumerate(self.lengths):  # without its padding
            first = max(0, stop - window)
            index = self._new_positions[row, 0, first:stop, 0] % window
            for ring, x in pairs:
                ring[row].index_copy_(1, index, x[row, :, first:stop])
        return key, value, None if start else mask

    def recur(
        self, layer: nn.Module, advance: Callable[[Tensors | None], tuple[Tensor, Tensors]]
    ) -> Tensor:
        before = None if self._prefill else tuple(x[self._slots] for x in self._states[layer])
        output, after = advance(before)
        if layer not in self._states:
            self._states[layer] = [x.new_zeros(self._slot_count, *x.shape[1:]) for x in after]
        for buffer, x in zip(self._states[layer], after, strict=True):
            buffer[self._slots] = x
        return output

    def remember(self, layer: nn.Module, compute: Callable[[], Tensors]) -> Tensors:
        new = compute() if self._prefill else ()
        kept = [x[self._slots, :, : self._source_length] for x in self._allocated(layer, new)]
        return tuple(map(Tensor.copy_, kept, new) if new else kept)

    def objects(self, layer: nn.Module) -> list[dict[str, Any]]:
        slots = range(self._slots.start, self._slots.stop)
        return [self._objects.setdefault(slot, {}).setdefault(layer, {}) for slot in slots]

    def visible_keys(self, mask: Tensor | None, window: int | None) -> list[int] | None:
        if mask is None or mask is not self.mask or mask.size(2) > 1:
            return None
        return [min(start + 1, window or self._length) for start in self._starts]

    def _append(self, layer: nn.Module, new: Tensors, window: int | None) -> Tensors:
        so_far: Tensors = ()
        for buffer, x in zip(self._allocated(layer, new), new, strict=True):
            if (kind := (x.shape, window)) not in self._indices:
                positions = self._new_positions % window if window else self._new_positions
                self._indices[kind] = positions.expand_as(x)
            rounded = x if x.dtype == buffer.dtype else x.to(buffer.dtype)
            view = buffer[self._slots, :, : self._length]
            _scatter_positions_(view, self._indices[kind], rounded)
            so_far += (view,)
        return so_far

    def _allocated(self, layer: nn.Module, like: Tensors) -> list[Tensor]:
        if layer not in self._by_position:
            self._by_position[layer] = [self._empty(layer, x, like[0].dtype) for x in like]
        return self._by_position[layer]

    def _empty(self, layer: nn.Module, like: Tensor, dtype: torch.dtype) -> Tensor:
        positions = min(self._positions, self._windows.get(layer, self._positions))
        return like.new_zeros(self._slot_count, like.size(1), positions, like.size(3), dtype=dtype)

    def _buffers(self) -> Iterator[Tensor]:
        return itertools.chain(*self._by_position.values(), *self._states.values())

    def _copy_slots(self, origins: Mapping[int, int]) -> None:
        """Overwrite each slot among the keys with what its origin holds now."""
        if origins and (buffers := list(self._buffers())):
            new, old = to_device([list(origins), list(origins.values())], buffers[0].device)
            for buffer in buffers:
                buffer.index_copy_(0, new, buffer.index_select(0, old))

    def _resize(self, slots: int, positions: int) -> None:
        """Reallocate for the running batch. When one dimension grows, the other may shrink."""
        self._slot_count = 1 << (slots - 1).bit_length()
        self._positions = -(-positions // POSITIONS_MULTIPLE) * POSITIONS_MULTIPLE
        for layer, buffers in self._by_position.items():
            buffers[:] = [_filled(self._empty(layer, old, old.dtype), old) for old in buffers]
        for buffers in self._states.values():
            buffers[:] = [_filled(x.new_zeros(self._slot_count, *x.shape[1:]), x) for x in buffers]


def _scatter_positions_(buffer: Tensor, index: Tensor, new: Tensor) -> None:
    if buffer.is_cpu and buffer.itemsize == 2:  # as floats, all of `buffer` would be converted
        buffer, new = buffer.view(torch.int16), new.view(torch.int16)
    buffer.scatter_(2, index, new)


def _copied(objects: dict[nn.Module, dict[str, Any]]) -> dict[nn.Module, dict[str, Any]]:
    """A deep copy of one slot's objects, which still refers to the same layers and weights."""
    parts = (part for layer in objects for part in (*layer.modules(), *layer.parameters()))
    return copy.deepcopy(objects, {id(part): part for part in parts})


def _filled(new: Tensor, old: Tensor) -> Tensor:
    """`new`, with as much of `old` as it has room for."""
    both = tuple(map(slice, map(min, new.shape, old.shape)))
    new[both] = old[both]
    return new
