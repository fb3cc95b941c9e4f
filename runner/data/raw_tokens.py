"""Files of bare token ids, as nanoGPT and llm.c write them. They are read in place."""

import logging
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.config.data import TOKEN_TYPES
from runner.data.indexed import BIN, META, FileArray, IndexedDataset, OpenFile, beside
from runner.errors import InputError

log = logging.getLogger(__name__)

NANOGPT_NAMES = ("train.bin", "val.bin")
# llm.c's header has 256 int32, which begin with a magic number, a version and the token count.
LLMC_HEADER = struct.Struct("<3i1012x")
LLMC_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}


class RawFile(NamedTuple):
    path: Path
    dtype: str
    offset: int = 0  # the size of its header
    end_token: int | None = None  # a document ends after it
    begin_token: int | None = None  # a document begins with it


TokenFile = Path | RawFile  # a `Path` is the prefix of an indexed data set


class RawTokens:
    """An open `RawFile`, with the methods by which samples are read from an `IndexedDataset`."""

    def __init__(self, file: RawFile) -> None:
        self.file = file
        self.tokens = FileArray(OpenFile(file.path), file.dtype, file.offset)
        self.files = [self.tokens.file]

    def begins_document(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each token from `start` (at least 1) to `stop`, whether a document begins with it."""
        ids = self.tokens.read(start - 1, stop)
        return np.asarray((ids[:-1] == self.file.end_token) | (ids[1:] == self.file.begin_token))

    def in_prompt(self, start: int, stop: int) -> NDArray[np.bool_]:
        return np.zeros(stop - start, np.bool_)


def open_tokens(file: TokenFile) -> IndexedDataset | RawTokens:
    return RawTokens(file) if isinstance(file, RawFile) else IndexedDataset(file)


def data_path(file: TokenFile) -> Path:
    """The path of the file that holds the ids."""
    return file.path if isinstance(file, RawFile) else beside(file, BIN)


def inspect_raw_file(path: Path, format: str) -> RawFile:
    """Find the type of a file's ids: from llm.c's header, from `data.format`, or as nanoGPT's."""
    file = OpenFile(path)
    head = file.read(0, min(file.size, 1 << 14))
    magic, version, count = LLMC_HEADER.unpack_from(head.ljust(LLMC_HEADER.size, b"\0"))
    if dtype := LLMC_TYPES.get((magic, version)):
        if format in TOKEN_TYPES and format != dtype:
            raise InputError(f"data.format={format}, but the header of {path} says {dtype}")
        if file.size != LLMC_HEADER.size + count * np.dtype(dtype).itemsize:
            raise InputError(f"{path} lacks the {count:,} tokens of its header; copy it again")
        return RawFile(path, dtype, LLMC_HEADER.size)
    if format not in TOKEN_TYPES and not _is_nanogpts(path):
        raise InputError(
            f"{path} has no .idx beside it and no llm.c header. If it is a Megatron data set, "
            "restore the index; if it holds bare token ids, give their type, as in "
            "data.format=uint16"
        )
    dtype = format if format in TOKEN_TYPES else "uint16"
    if file.size % np.dtype(dtype).itemsize:
        raise InputError(
            f"{path} has {file.size:,} bytes, which is no whole number of {dtype} ids; "
            "check data.format, or copy the file again"
        )
    if dtype == "uint16" and _is_wider_than_16_bits(head):
        raise InputError(f"{path} holds 32-bit or 64-bit ids, not uint16; set data.format")
    if format not in TOKEN_TYPES:
        log.info("%s is read as nanoGPT's uint16 ids; data.format gives another type", path)
    return RawFile(path, dtype)


def _is_nanogpts(path: Path) -> bool:
    return path.name in NANOGPT_NAMES and not path.with_suffix(META).exists()


def _is_wider_than_16_bits(head: bytes) -> bool:
    """Read as uint16, every second value is then the upper half of an id, which is nearly 0."""
    halves = np.frombuffer(head, "<u2")
    return len(halves) >= 16 and bool(halves[1::2].max() < 4 <= halves[::2].max())
