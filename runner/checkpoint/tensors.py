"""Writing and reading boxes (rectangular slices) of named tensors.

Each rank writes one file. It holds a `torch.save` record for each box, as the files of
`torch.distributed.checkpoint` do, and after each record a checksum. Boxes that are alike lie one
after another, so the index lists them once and doesn't grow with layers × ranks.

A reader asks for a `TensorSlice` of any box, and gets it from the stored boxes that overlap it:

    shape (8, 4), saved at tp=2    rows 0-3 in mp_rank_00, rows 4-7 in mp_rank_01
    read at tp=4, on rank 1        rows 2-3, from the first of these
"""

import io
import itertools
import math
import pickle
import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.manifest import (
    CHECKSUM_BYTES,
    DamagedError,
    StoredBox,
    StoredTensor,
    TensorGroup,
)
from runner.distributed.placement import Box, Shard, overlap, whole, within
from runner.errors import InputError

# The square of a larger number is infinite in fp32 and bf16, so no norm layer can take it.
LARGEST_WEIGHT = torch.finfo(torch.float32).max ** 0.5


@dataclass(frozen=True)
class TensorSlice:
    """The values of `box` of a tensor whose full shape is `shape`."""

    values: Tensor
    box: Box
    shape: tuple[int, ...]

    @property
    def form(self) -> tuple[tuple[int, ...], str, tuple[int, ...], tuple[int, ...]]:
        """The tensor's shape and dtype, and the box's origin and size."""
        dtype = str(self.values.dtype).removeprefix("torch.")
        return self.shape, dtype, tuple(r.start for r in self.box), tuple(map(len, self.box))

    @classmethod
    def whole(cls, values: Tensor) -> "TensorSlice":
        return cls(values, whole(values.shape), tuple(values.shape))

    def fill_from(self, values: Tensor, box: Box | None = None) -> int:
        """Copy the overlap with `values`, which hold `box` or else all. Returns its size."""
        box = whole(self.shape) if box is None else box
        if all(common := overlap(box, self.box)):
            self.values[within(common, self.box)] = values[within(common, box)]
        return math.prod(map(len, common))


def part_of(shard: Shard, values: Tensor | None = None) -> TensorSlice:
    """The shard's weights, or other `values` that are laid out like them."""
    return TensorSlice(shard.value if values is None else values, shard.box, shard.placement.shape)


def weight_parts(shards: Iterable[Shard]) -> dict[str, TensorSlice]:
    """The weights that this rank saves, by checkpoint key. A frozen base is left out."""
    return {
        f"model/{s.name}": part_of(s) for s in shards if s.counted and not s.placement.frozen_base
    }


def read(checkpoint: Checkpoint, key: str, part: TensorSlice) -> None:
    if key not in checkpoint.manifest.tensors:
        raise InputError(f"{checkpoint.folder} has no {key}, so it belongs to another model")
    read_part(checkpoint.folder, key, checkpoint.manifest.tensors[key], part)


def weight_key(checkpoint: Checkpoint, name: str, weights: str) -> str:
    """The checkpoint key of weight `name`. One without an EMA falls back to `model/`."""
    key = f"{weights}/{name}"
    return key if key in checkpoint.manifest.tensors else f"model/{name}"


def write_parts(parts: Mapping[str, TensorSlice], folder: Path, file: str) -> list[TensorGroup]:
    """Write this rank's `parts` to `file` in `folder`. With nothing to write it makes no file."""
    ordered = sorted((part.form, name) for name, part in parts.items() if part.values.numel())
    if not ordered:
        return []
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    salt, groups, start = secrets.randbits(32), [], 0
    with (folder / file).open("wb") as stream:
        records = [(form, _write(stream, parts[name].values, salt), name) for form, name in ordered]
    for ((shape, dtype, origin, size), length), alike in itertools.groupby(
        records, lambda r: r[:2]
    ):
        names = [name for _, _, name in alike]
        piece = StoredBox(
            origin=origin, size=size, file=file, start=start, length=length, salt=salt
        )
        groups.append(TensorGroup(names=names, shape=shape, dtype=dtype, pieces=[piece]))
        start = piece.start_of(len(names))
    return groups


def merge_groups(groups: Iterable[TensorGroup]) -> list[TensorGroup]:
    """Join the groups that several ranks wrote of the same tensors."""
    pieces: dict[tuple[tuple[str, ...], tuple[int, ...], str], list[StoredBox]] = defaultdict(list)
    for group in groups:
        pieces[tuple(group.names), group.shape, group.dtype] += group.pieces
    return [
        TensorGroup(names=list(names), shape=shape, dtype=dtype, pieces=found)
        for (names, shape, dtype), found in pieces.items()
    ]


def read_part(folder: Path, key: str, stored: StoredTensor, part: TensorSlice) -> None:
    """Fill `part` from the stored pieces that overlap it, holding one piece at a time."""
    if stored.shape != part.shape:
        raise InputError(
            f"{key} has shape {list(stored.shape)} in {folder}, "
            f"but {list(part.shape)} in this model"
        )
    pieces = stored.overlapping(part.box)
    filled = sum(part.fill_from(_read(folder, piece, index), piece.box) for piece, index in pieces)
    if filled != part.values.numel():
        raise InputError(f"{folder} holds only a part of {key}")


def has_overflowed(weight: Tensor) -> bool:
    """Whether a diverged run left it. Large negative values don't count: masks have those."""
    return bool(
        weight.is_floating_point() and weight.numel() and not weight.max().item() < LARGEST_WEIGHT
    )


def overflow_message(name: str) -> str:
    return f"{name} has values that are not finite, or too large to square"


def _write(stream: BinaryIO, values: Tensor, salt: int) -> int:
    """Write one record and its checksum, and return the record's length."""
    values = values.detach().cpu().contiguous()
    if values.untyped_storage().nbytes() > values.nbytes:  # torch.save writes a view's whole base
        values = values.clone()
    torch.save(values, record := io.BytesIO())
    length = stream.write(record.getbuffer())
    stream.write(_checksum(record.getbuffer(), salt))
    return length


def _read(folder: Path, piece: StoredBox, index: int) -> Tensor:
    try:
        with (folder / piece.file).open("rb") as stream:
            stream.seek(piece.start_of(index))
            record, checksum = stream.read(piece.length), stream.read(CHECKSUM_BYTES)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Did a live run prune it?") from error
    if piece.salt is not None and checksum != _checksum(record, piece.salt):
        raise DamagedError(folder, f"{piece.file} doesn't match its checksum")
    try:
        tensor = torch.load(io.BytesIO(record), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        tensor = None
    if not isinstance(tensor, Tensor) or tensor.shape != piece.size:
        raise InputError(f"{folder / piece.file} holds something other than the tensor it should")
    return tensor


def _checksum(record: bytes | memoryview, salt: int) -> bytes:
    return zlib.crc32(record, salt).to_bytes(CHECKSUM_BYTES, "little")
