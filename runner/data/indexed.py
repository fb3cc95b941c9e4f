"""Megatron's indexed data set, and the two files that Lockstep writes beside it.

    PREFIX.bin      the tokens
    PREFIX.idx      a header, lengths [sequences], byte offsets [sequences], and the first sequence
                    of each document [documents + 1]
    PREFIX.meta     `Meta`: what made them
    PREFIX.prompts  the start and stop of each run of tokens that takes no part in the loss

For example, documents of 4 and 2 uint16 tokens have the lengths [4, 2], the offsets [0, 8] and the
document starts [0, 1, 2]. No array is loaded whole: a look-up is a binary search in the file.
"""

import os
import struct
import weakref
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel, ValidationError

from runner.config.data import Holds
from runner.errors import InputError

FORMAT_VERSION = 1
FORMAT_WITH_HOLDS = 2  # of preferences and prompts, which a reader of format 1 would take for text
BIN, IDX, META, PROMPTS = ".bin", ".idx", ".meta", ".prompts"

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LENGTH, OFFSET = np.dtype("<i4"), np.dtype("<i8")
MAX_SEQUENCE = 2**31 - 1
CHUNK = 1 << 18  # values held at a time
FAULTS_KEPT = 5


class DamagedTokensError(InputError):
    """A file of the data set `prefix` differs from what was written."""

    def __init__(self, path: Path, prefix: Path) -> None:
        super().__init__(path, prefix)
        self.path, self.prefix = path, prefix

    def __str__(self) -> str:
        return f"{self.path} is damaged, as its checksum has changed; copy or prepare it again"


class Skipped(BaseModel):
    """The bad records that `data.bad_records=skip` left out."""

    count: int = 0
    first: list[str] = []  # the place and the fault of the first few

    @classmethod
    def of(cls, faults: Sequence[str]) -> "Skipped":
        return cls(count=len(faults), first=list(faults[:FAULTS_KEPT]))

    def then(self, other: "Skipped") -> "Skipped":
        first = (self.first + other.first)[:FAULTS_KEPT]
        return Skipped(count=self.count + other.count, first=first)

    def __str__(self) -> str:
        which = "" if self.count == len(self.first) else ", such as"
        return "\n  ".join([f"skipped {self.count:,} bad record(s){which}:", *self.first])


class Meta(BaseModel):
    format: int = FORMAT_VERSION
    holds: Holds = "documents"
    recipe: str  # a digest of the input, the fields and the tokenizer
    tokenizer: str  # its name
    fingerprint: str  # the tokenizer's
    characters: str = ""  # the vocabulary of `char`
    begins_documents: bool = False  # whether each document has a begin token
    chat_template: str = ""  # a digest of the template, if it rendered any of the documents
    tokens: int = 0
    prompts: int = 0
    extra_records: int = 0  # how many more records than conversations the template made
    skipped: Skipped = Skipped()
    crc32: dict[str, int] = {}  # of each of the other files, by its suffix


def beside(prefix: Path, suffix: str) -> Path:
    """The prefix's file with `suffix`, in upper case if only that exists."""
    lower, upper = (Path(f"{prefix}{spelling}") for spelling in (suffix, suffix.upper()))
    return upper if upper.exists() and not lower.exists() else lower


def token_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class OpenFile:
    """Read by position and not mapped, so that a process's memory doesn't grow with the corpus."""

    def __init__(self, path: Path) -> None:
        try:
            self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"{path} can't be read: {error.strerror}") from error
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        if len(data := os.pread(self.descriptor, size, offset)) < size:
            raise InputError(f"{self.path} is cut short; copy or prepare it again")
        return data


class FileArray:
    """`length` values from byte `offset` of a file on, or else all that follow."""

    def __init__(
        self, file: OpenFile, dtype: DTypeLike, offset: int = 0, length: int | None = None
    ) -> None:
        self.file, self.dtype, self.offset = file, np.dtype(dtype), offset
        self.length = (file.size - offset) // self.dtype.itemsize if length is None else length
        self.end = offset + self.length * self.dtype.itemsize

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        width = self.dtype.itemsize
        data = self.file.read(self.offset + start * width, (stop - start) * width)
        return np.frombuffer(data, self.dtype)

    def chunks(self) -> Iterator[NDArray[Any]]:
        for start in range(0, self.length, CHUNK):
            yield self.read(start, min(start + CHUNK, self.length))


class IndexedDataset:
    """Opening checks the header and the sizes, in a time that doesn't depend on them."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        index = OpenFile(beside(prefix, IDX))
        magic, version, code, sequences, starts = HEADER.unpack(index.read(0, HEADER.size))
        if (magic, version) != (MAGIC, 1) or code not in TYPES:
            raise InputError(f"{index.path} is not a Megatron index (version 1) of integer tokens")
        self.lengths = FileArray(index, LENGTH, HEADER.size, sequences)
        self.offsets = FileArray(index, OFFSET, self.lengths.end, sequences)
        self.document_starts = FileArray(index, OFFSET, self.offsets.end, starts)
        # A multimodal index has one more byte for each sequence.
        if index.size - self.document_starts.end not in (0, sequences):
            raise _wrong_size(index, self.document_starts.end)
        self.tokens = FileArray(OpenFile(beside(prefix, BIN)), TYPES[code])
        self.width, last = self.tokens.dtype.itemsize, sequences - 1
        size = self.offsets[last] + self.lengths[last] * self.width if sequences else 0
        if self.tokens.file.size != size:
            raise _wrong_size(self.tokens.file, size)
        self.meta, self.prompt_edges = read_meta(prefix), None
        if self.meta and self.meta.tokens != len(self.tokens):
            raise InputError(f"{beside(prefix, META)} describes other tokens than these; delete it")
        if self.meta and self.meta.prompts:
            self.prompt_edges = FileArray(OpenFile(beside(prefix, PROMPTS)), OFFSET)
            if self.prompt_edges.file.size != (size := 2 * self.meta.prompts * OFFSET.itemsize):
                raise _wrong_size(self.prompt_edges.file, size)
        arrays = self.tokens, self.offsets, self.prompt_edges
        self.files = [array.file for array in arrays if array is not None]

    def check_content(self) -> None:
        """Read all of the files, if Lockstep wrote them and recorded their checksums."""
        for suffix, expected in self.meta.crc32.items() if self.meta else ():
            if crc32(path := beside(self.prefix, suffix)) != expected:
                raise DamagedTokensError(path, self.prefix)

    def check_index(self) -> None:
        """Read all of the index: sequences must lie back to back, and documents in order."""
        end, first, in_order = 0, 0, True
        for lengths, offsets in zip(self.lengths.chunks(), self.offsets.chunks(), strict=True):
            edges = np.append(offsets, offsets[-1] + int(lengths[-1]) * self.width)
            sizes = lengths.astype(np.int64) * self.width
            in_order &= offsets[0] == end and sizes.min() >= 0 and (np.diff(edges) == sizes).all()
            end = edges[-1]
        for starts in self.document_starts.chunks():
            in_order &= starts.min() >= first and (np.sort(starts) == starts).all()
            first = starts[-1]
        if not in_order or first > len(self.lengths):
            raise InputError(f"{self.offsets.file.path} is damaged; copy or prepare it again")

    def begins_document(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each token from `start` to `stop`, whether a document begins with it."""
        low, high = (bisect_left(self.offsets, edge * self.width) for edge in (start, stop))
        first, last = (bisect_left(self.document_starts, edge) for edge in (low, high))
        offsets = self.offsets.read(low, high)[self.document_starts.read(first, last) - low]
        begins = np.zeros(stop - start, np.bool_)
        begins[offsets // self.width - start] = True
        return begins

    def document_edges(self, start: int, stop: int) -> NDArray[np.int64]:
        """The starts of the documents that begin from `start` to `stop`, and the last one's end."""
        sequences = (bisect_left(self.offsets, edge * self.width) for edge in (start, stop))
        first, last = (bisect_left(self.document_starts, number) for number in sequences)
        numbers = self.document_starts.read(first, min(last + 1, len(self.document_starts)))
        if not len(numbers):
            return np.array([stop])
        offsets = self.offsets.read(numbers[0], min(numbers[-1] + 1, len(self.offsets)))
        return np.asarray(np.append(offsets // self.width, len(self.tokens))[numbers - numbers[0]])

    def next_outside_prompts(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each of the sorted `positions`, the first from there on that is in no prompt."""
        if (edges := self.prompt_edges) is None or not len(positions):
            return positions
        low, high = (bisect_right(edges, positions[end]) // 2 * 2 for end in (0, -1))
        starts, stops = edges.read(low, min(high + 2, len(edges))).reshape(-1, 2).T
        prompt = np.searchsorted(starts, positions, "right") - 1  # -1 selects the appended 0
        return np.asarray(np.maximum(positions, np.append(stops, 0)[prompt]))

    def in_prompt(self, start: int, stop: int) -> NDArray[np.bool_]:
        """For each token from `start` to `stop`, whether it belongs to a prompt."""
        if (edges := self.prompt_edges) is None:
            return np.zeros(stop - start, np.bool_)
        low, high = bisect_right(edges, start), bisect_right(edges, stop)
        passed = low + np.searchsorted(edges.read(low, high), np.arange(start, stop), "right")
        return np.asarray(passed % 2 == 1)


def read_meta(prefix: Path) -> Meta | None:
    """None for a data set that another tool wrote."""
    if not (path := beside(prefix, META)).is_file():
        return None
    try:
        meta = Meta.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(f"{path} can't be read; prepare the data again") from error
    if meta.format not in (FORMAT_VERSION, FORMAT_WITH_HOLDS):
        raise InputError(f"{path} has format {meta.format}; upgrade Lockstep to read it")
    return meta


def crc32(path: Path) -> int:
    checksum = 0
    for chunk in FileArray(OpenFile(path), np.uint8).chunks():
        checksum = zlib.crc32(chunk.data, checksum)
    return checksum


def write_index(path: Path, ends: FileArray, dtype: np.dtype[Any]) -> None:
    """Index the documents that end at the token numbers `ends`."""

    def sequences() -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]]:
        """Starts and stops, and the count for each document: one, unless its length overflows."""
        previous = 0
        for stops in ends.chunks():
            starts, previous = np.append(previous, stops[:-1]), stops[-1]
            counts = np.maximum(-((starts - stops) // MAX_SEQUENCE), 1)
            within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            starts = np.repeat(starts, counts) + within * MAX_SEQUENCE
            yield starts, np.append(starts[1:], previous), counts

    code = next(code for code, name in TYPES.items() if np.dtype(name) == dtype)
    total = sum(len(starts) for starts, _, _ in sequences())
    with path.open("wb") as file:
        file.write(HEADER.pack(MAGIC, 1, code, total, len(ends) + 1))
        for starts, stops, _ in sequences():
            file.write((stops - starts).astype(LENGTH).tobytes())
        for starts, _, _ in sequences():
            file.write((starts * dtype.itemsize).astype(OFFSET).tobytes())
        file.write(bytes(OFFSET.itemsize))
        before = 0
        for _, _, counts in sequences():
            file.write((before + counts.cumsum()).astype(OFFSET).tobytes())
            before += counts.sum()


def _wrong_size(file: OpenFile, expected: int) -> InputError:
    fault = "is cut short" if file.size < expected else "is too long"
    return InputError(
        f"{file.path} {fault}: it has {file.size:,} bytes and should have {expected:,}; "
        "copy or prepare it again"
    )
