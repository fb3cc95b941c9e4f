"""Boxes of named tensors, in the files of `torch.distributed.checkpoint` (DCP).

DCP writes them, so PyTorch's own tools can read a checkpoint. We read them back through the
manifest's index, because DCP's own index is a pickle, and unpickling can run code.
"""

import io
import math
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StoragePrefix
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from runner.checkpoint.manifest import Piece, Stored
from runner.config.errors import InputError
from runner.parallel.mesh import Group
from runner.parallel.placement import Box, overlap, within


@dataclass(frozen=True)
class Part:
    """The values of `box` of a tensor whose full shape is `shape`."""

    values: Tensor
    box: Box
    shape: tuple[int, ...]


def write_parts(
    parts: Mapping[str, Part], folder: Path, mine: str, group: Group
) -> dict[str, Stored]:
    """All ranks write their parts, each into its sub-folder `mine`. Rank 0 gets the index."""
    writer = _RankFolderWriter(folder, mine)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(
                {},
                storage_writer=writer,
                planner=_PartPlanner(
                    {key: part for key, part in parts.items() if part.values.numel()}
                ),
                process_group=group.handle,
                no_dist=group.size == 1,
            )
    except dcp.CheckpointException as failures:
        error: BaseException | None = failures.failures[min(failures.failures)][0]
        causes = []
        while error is not None:  # torch.save hides a full disk behind an error of its own
            causes.append(error)
            error = error.__context__
        raise next((e for e in causes if isinstance(e, OSError)), causes[0]) from None
    return writer.index


def read_part(folder: Path, key: str, stored: Stored, part: Part) -> None:
    """Fill `part` from the stored pieces that overlap it, holding one piece at a time."""
    if stored.shape != part.shape:
        raise InputError(
            f"{key} has shape {list(stored.shape)} in {folder}, "
            f"but {list(part.shape)} in this model"
        )
    filled = 0
    for piece in stored.pieces:
        box = tuple(range(a, a + n) for a, n in zip(piece.origin, piece.size, strict=True))
        common = overlap(box, part.box)
        if all(common):
            part.values[within(common, part.box)] = _read_piece(folder, piece)[within(common, box)]
            filled += math.prod(map(len, common))
    if filled != part.values.numel():
        raise InputError(f"{folder} holds only a part of {key}")


def _read_piece(folder: Path, piece: Piece) -> Tensor:
    try:
        with (folder / piece.file).open("rb") as file:
            file.seek(piece.start)
            content = io.BytesIO(file.read(piece.length))
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Did a live run prune it?") from error
    try:
        tensor = torch.load(content, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        tensor = None
    if not isinstance(tensor, Tensor) or tensor.shape != piece.size:
        raise InputError(f"{folder / piece.file} holds something other than the tensor it should")
    return tensor


class _PartPlanner(dcp.DefaultSavePlanner):
    def __init__(self, parts: Mapping[str, Part]) -> None:
        super().__init__(flatten_state_dict=False)
        self.parts = parts

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, part in self.parts.items():
            origin = torch.Size(indices.start for indices in part.box)
            chunk = dcp.ChunkStorageMetadata(origin, part.values.shape)
            data = TensorWriteData(
                chunk, TensorProperties(part.values.dtype), torch.Size(part.shape)
            )
            items.append(
                dcp.WriteItem(MetadataIndex(key, origin), WriteItemType.SHARD, tensor_data=data)
            )
        self.plan = dcp.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self.parts[write_item.index.fqn].values


class _RankFolderWriter(dcp.FileSystemWriter):
    def __init__(self, folder: Path, mine: str) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)
        self.mine = folder / mine
        self.index: dict[str, Stored] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        if not plan.items:  # a replica with no state of its own gets no folder
            nothing: torch.futures.Future[list[Any]] = torch.futures.Future()
            nothing.set_result([])
            return nothing
        self.mine.mkdir(exist_ok=True)
        prefix = _StoragePrefix(f"{self.mine.name}/state_")
        return super().write_data(replace(plan, storage_data=prefix), planner)

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        written = {result.index: result.storage_data for some in results for result in some}
        for key, tensor in metadata.state_dict_metadata.items():
            assert isinstance(tensor, dcp.TensorStorageMetadata)
            places = (written[MetadataIndex(key, c.offsets)] for c in tensor.chunks)
            pieces = [
                Piece(
                    origin=c.offsets,
                    size=c.sizes,
                    file=p.relative_path,
                    start=p.offset,
                    length=p.length,
                )
                for c, p in zip(tensor.chunks, places, strict=True)
            ]
            dtype = str(tensor.properties.dtype).removeprefix("torch.")
            self.index[key] = Stored(shape=tensor.size, dtype=dtype, pieces=pieces)
