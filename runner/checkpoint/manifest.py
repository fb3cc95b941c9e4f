"""The manifest: all that a checkpoint holds besides its tensors' bytes, as plain JSON."""

import json
import zlib
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from runner.config.errors import InputError
from runner.config.files import write_atomically

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"


class DamagedError(Exception):
    """A checkpoint isn't whole. The message says how."""


def _inside(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError(f"{path} is outside the checkpoint")
    return path


InsidePath = Annotated[str, AfterValidator(_inside)]


class File(BaseModel):
    size: int
    crc32: int

    @classmethod
    def measure(cls, path: Path) -> "File":
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
            return cls(size=file.tell(), crc32=checksum)


class Piece(BaseModel):
    """A box of a tensor, and the bytes of a file that hold it."""

    origin: tuple[int, ...]
    size: tuple[int, ...]
    file: InsidePath
    start: int
    length: int


class Stored(BaseModel):
    shape: tuple[int, ...]
    dtype: str
    pieces: list[Piece]


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    step: int
    release: bool = False  # weights alone
    pinned: bool = False  # never pruned
    config: dict[str, Any]  # by dotted key; data to compare and copy from, never to run
    code: dict[str, str] = {}
    tokenizer: str  # fingerprints
    data: str
    state: dict[str, Any] = {}
    files: dict[InsidePath, File] = {}
    tensors: dict[str, Stored] = {}

    def write(self, folder: Path) -> None:
        content = self.model_dump(mode="json")
        write_atomically(folder / MANIFEST, json.dumps({**content, "crc32": _checksum(content)}))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            checksum, version = content.pop("crc32"), content["format_version"]
        except FileNotFoundError as error:
            raise DamagedError(f"it has no {MANIFEST}") from error
        except PermissionError as error:
            raise InputError(f"{error.filename} may not be read: {error.strerror}") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"its {MANIFEST} can't be read") from error
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has checkpoint format {version}, and this Lockstep reads up to "
                f"{FORMAT_VERSION}; upgrade lockstep-runner"
            )
        if checksum != _checksum(content):
            raise DamagedError(f"its {MANIFEST} doesn't match its checksum")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise DamagedError(f"its {MANIFEST} is invalid: {error.errors()[0]['msg']}") from error

    def check_files(self, folder: Path, part: int = 0, parts: int = 1) -> None:
        """Check the sizes and checksums of every `parts`-th file, from number `part`."""
        for name in sorted(self.files)[part::parts]:
            try:
                found = File.measure(folder / name)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
                raise DamagedError(f"{name} is missing") from error
            except OSError as error:  # says nothing about the file, so it is not set aside
                raise InputError(f"{folder / name} can't be read: {error.strerror}") from error
            if found.size != self.files[name].size:
                raise DamagedError(f"{name} has {found.size} bytes, not {self.files[name].size}")
            if found.crc32 != self.files[name].crc32:
                raise DamagedError(f"{name} doesn't match its checksum")


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
