"""`.metadata`, through which the tools of `torch.distributed.checkpoint` (DCP) read a checkpoint.

Lockstep only writes it: it is a pickle, and unpickling can run code.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

from runner.checkpoint.manifest import StoredBox, TensorGroup

METADATA = ".metadata"


class _Call:
    """Unpickles as `function(*arguments)`.

    DCP's index has objects for each piece of each tensor: millions at 1,024 ranks, and minutes of
    Python for rank 0. Written as calls of `map` and `zip`, they are made by whoever reads the file.
    """

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        return self.function, self.arguments


def write_dcp_metadata(groups: Sequence[TensorGroup], folder: Path) -> None:
    chunks: dict[str, list[object]] = defaultdict(list)
    for group in groups:
        boxes = [ChunkStorageMetadata(*map(torch.Size, (p.origin, p.size))) for p in group.pieces]
        for name in group.names:
            chunks[name].append(boxes)
    tensors = {
        name: _Call(
            TensorStorageMetadata,
            TensorProperties(getattr(torch, group.dtype)),
            torch.Size(group.shape),
            _Call(list, _Call(chain, *chunks[name])),
        )
        for group in groups
        for name in group.names
    }
    locations = (_locations(group.names, piece) for group in groups for piece in group.pieces)
    metadata = _Call(Metadata, tensors, None, _Call(dict, _Call(chain, *locations)))
    (folder / METADATA).write_bytes(pickle.dumps(metadata))


def _locations(names: list[str], piece: StoredBox) -> _Call:
    """Pairs of a tensor's box, and where its record is."""
    starts = range(piece.start, piece.start_of(len(names)), piece.start_of(1) - piece.start)
    return _Call(
        zip,
        _Call(map, MetadataIndex, names, _Call(repeat, piece.origin)),
        _Call(map, _StorageInfo, _Call(repeat, piece.file), starts, _Call(repeat, piece.length)),
    )
