"""The manifest: all that a checkpoint holds besides its tensors' bytes, as plain JSON.

Rank 0 writes it last, with a checksum of its own. Its index says where each tensor's boxes are:

    TensorGroup   names [model/blocks.0.mlp.up.weight, model/blocks.1...], shape (128, 32)
      StoredBox   origin (0, 0), size (64, 32), in mp_rank_00/state_0.distcp from byte `start`
      StoredBox   origin (64, 0), size (64, 32), in mp_rank_01/state_0.distcp
"""

import functools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ValidationError

from runner.config.migrations import upgraded_manifest, upgraded_state
from runner.errors import InputError, first_invalid
from runner.files import write_atomically

FORMAT_VERSION = 4  # 3 and 4 have a `base`. A checkpoint without one is written as 2
CHECKSUM_BYTES = 4
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"
# In the `state` of the checkpoint that a failed run ended with, one of these keys has the cause.
DIVERGED = "diverged"  # the weights are unusable
FAILED = "failed"  # they are usable


class DamagedError(Exception):
    """The checkpoint in `folder` is incomplete or corrupt. The message says how."""

    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(folder, reason)
        self.folder, self.reason = folder, reason

    def __str__(self) -> str:
        return self.reason


def _inside(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError(f"{path} is outside the checkpoint")
    return path


InsidePath = Annotated[str, AfterValidator(_inside)]


class File(BaseModel):
    size: int
    crc32: int | None = None  # a file of tensors has a checksum after each record instead

    @classmethod
    def measure(cls, path: Path, *, checksum: bool = True) -> "File":
        with path.open("rb") as file:
            crc32 = 0
            while checksum and (block := file.read(1 << 22)):
                crc32 = zlib.crc32(block, crc32)
            return cls(size=file.seek(0, os.SEEK_END), crc32=crc32 if checksum else None)


class StoredBox(BaseModel):
    """One box of each tensor of a group, and the consecutive records of a file that hold them."""

    origin: tuple[int, ...]
    size: tuple[int, ...]
    file: InsidePath
    start: int
    length: int  # of one record, without its checksum
    # The CRC's initial value. It is random, so that another file's records fail the check.
    # In format 1 records have no checksums.
    salt: int | None = None

    @property
    def box(self) -> tuple[range, ...]:
        return tuple(range(a, a + n) for a, n in zip(self.origin, self.size, strict=True))

    def start_of(self, index: int) -> int:
        """Where the record of the group's tensor number `index` starts."""
        return self.start + index * (self.length + CHECKSUM_BYTES)


class TensorGroup(BaseModel):
    """Tensors of one shape and dtype that are stored in the same boxes."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: str
    pieces: list[StoredBox]

    def overlapping(self, box: tuple[range, ...]) -> list[StoredBox]:
        if box not in self._overlaps:
            self._overlaps[box] = [
                piece
                for piece in self.pieces
                if all(
                    max(a.start, b.start) < min(a.stop, b.stop)
                    for a, b in zip(piece.box, box, strict=True)
                )
            ]
        return self._overlaps[box]

    @functools.cached_property
    def _overlaps(self) -> dict[tuple[range, ...], list[StoredBox]]:
        return {}


class StoredTensor(NamedTuple):
    """One tensor: the groups that hold pieces of it, each with the tensor's number in it."""

    shape: tuple[int, ...]
    dtype: str
    groups: list[tuple[TensorGroup, int]]

    def overlapping(self, box: tuple[range, ...]) -> Iterator[tuple[StoredBox, int]]:
        return ((piece, index) for group, index in self.groups for piece in group.overlapping(box))


def index_by_name(groups: Iterable[TensorGroup]) -> dict[str, StoredTensor]:
    index: dict[str, StoredTensor] = {}
    for group in groups:
        for number, name in enumerate(group.names):
            stored = index.setdefault(name, StoredTensor(group.shape, group.dtype, []))
            stored.groups.append((group, number))
    return index


class Manifest(BaseModel):
    format_version: Literal[2, 3, 4] = 2
    step: int
    release: bool = False  # weights alone
    pinned: bool = False  # never pruned
    config: dict[str, Any]  # by dotted key; data to compare and copy from, never to run
    code: dict[str, str] = {}
    tokenizer: str  # fingerprints
    data: str
    base: dict[str, Any] | None = None  # where the frozen weights are that it leaves out
    state: dict[str, Any] = {}
    files: dict[InsidePath, File] = {}
    tensor_groups: list[TensorGroup] = []

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return index_by_name(self.tensor_groups)

    def write(self, folder: Path) -> None:
        content = self.model_dump(mode="json")
        write_atomically(folder / MANIFEST, json.dumps({**content, "crc32": _checksum(content)}))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            checksum, version = content.pop("crc32"), content["format_version"]
        except FileNotFoundError as error:
            raise DamagedError(folder, f"it has no {MANIFEST}") from error
        except PermissionError as error:
            raise InputError(f"{error.filename} may not be read: {error.strerror}") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(folder, f"its {MANIFEST} can't be read") from error
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has checkpoint format {version}, and this Lockstep reads up to "
                f"{FORMAT_VERSION}; upgrade lockstep-runner"
            )
        if checksum != _checksum(content):
            raise DamagedError(folder, f"its {MANIFEST} doesn't match its checksum")
        try:
            manifest = cls.model_validate(upgraded_manifest(content))
        except ValidationError as error:
            *_, problem = first_invalid(error)
            raise DamagedError(folder, f"its {MANIFEST} is invalid: {problem}") from error
        manifest.state = upgraded_state(manifest.state, manifest.config)
        return manifest

    def check_files(self, folder: Path, part: int = 0, parts: int = 1) -> None:
        """Check the sizes and whole-file checksums of every `parts`-th file, from number `part`."""
        for name in sorted(self.files)[part::parts]:
            try:
                found = File.measure(folder / name, checksum=self.files[name].crc32 is not None)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
                raise DamagedError(folder, f"{name} is missing") from error
            except OSError as error:  # says nothing about the file, so it is not set aside
                raise InputError(f"{folder / name} can't be read: {error.strerror}") from error
            if found.size != self.files[name].size:
                raise DamagedError(
                    folder, f"{name} has {found.size} bytes, not {self.files[name].size}"
                )
            if found.crc32 != self.files[name].crc32:
                raise DamagedError(folder, f"{name} doesn't match its checksum")


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
