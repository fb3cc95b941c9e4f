"""Token files: indexed data sets, and bare ids as nanoGPT and llm.c write them.

A `Source` has the files behind one path of the config, each with a `Summary` of its tokens. A
`Stream` joins ranges of them, and `TokenFiles` opens them for a run and notices if one changes.
"""

import functools
import logging
import os
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.config.data import TOKEN_TYPES
from runner.data.indexed import (
    BIN,
    CHUNK,
    META,
    FileArray,
    IndexedDataset,
    Meta,
    OpenFile,
    beside,
    read_meta,
)
from runner.errors import InputError, RunError
from runner.progress import Advance

log = logging.getLogger(__name__)

NANOGPT_NAMES = ("train.bin", "val.bin")
# llm.c's header has 256 int32, which begin with a magic number, a version and the token count.
LLMC_HEADER = struct.Struct("<3i1012x")
LLMC_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
# The checksum is the sum of token i × BASE ** i. Unlike a hash, that of joined data follows from
# those of its parts, so it doesn't depend on how the tokens are shared out between files.
BASE, MODULUS = 0x9E3779B97F4A7C15, 2**64
MAX_OPEN = 128  # token files, of up to three descriptors each
MAX_REREAD = 256 << 20  # bytes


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
    is_nanogpts = path.name in NANOGPT_NAMES and not path.with_suffix(META).exists()
    if format not in TOKEN_TYPES and not is_nanogpts:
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


class Summary(NamedTuple):
    tokens: int = 0
    checksum: int = 0
    lowest: int = 0  # the lowest id, if any is negative
    highest: int = 0
    documents: int = 0
    prompt_tokens: int = 0

    def then(self, other: "Summary") -> "Summary":
        """The summary of these tokens followed by the `other`'s."""
        return Summary(
            self.tokens + other.tokens,
            (self.checksum + other.checksum * pow(BASE, self.tokens, MODULUS)) % MODULUS,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.documents + other.documents,
            self.prompt_tokens + other.prompt_tokens,
        )


def summarize(file: TokenFile, advance: Advance) -> Summary:
    """Reads all of the file, and compares its checksums if it has any."""
    if isinstance(dataset := open_tokens(file), IndexedDataset):
        dataset.check_content()
    return _summary_of(dataset, advance)


def _summary_of(dataset: IndexedDataset | RawTokens, advance: Advance) -> Summary:
    """A file of bare ids counts as one document."""
    summary = Summary(documents=1)
    if isinstance(dataset, IndexedDataset):
        dataset.check_index()
        edges = dataset.prompt_edges.chunks() if dataset.prompt_edges else ()
        summary = Summary(
            documents=max(len(dataset.document_starts) - 1, 0),
            prompt_tokens=sum(int((chunk[1::2] - chunk[::2]).sum()) for chunk in edges),
        )
    powers = np.full(min(CHUNK, len(dataset.tokens)), BASE, np.uint64).cumprod()
    for ids in dataset.tokens.chunks():
        checksum = int(ids.astype(np.uint64) @ powers[: len(ids)])
        summary = summary.then(Summary(len(ids), checksum, int(ids.min()), int(ids.max())))
        advance(ids.nbytes)
    return summary


def token_stamp(dataset: IndexedDataset | RawTokens) -> list[int]:
    return stamp_of(os.fstat(file.descriptor) for file in dataset.files)


def stamp_of(states: Iterable[os.stat_result]) -> list[int]:
    """Each file's size and times, which change when its content does."""
    return [fact for s in states for fact in (s.st_size, s.st_mtime_ns, s.st_ctime_ns)]


@dataclass(frozen=True)
class Source:
    """The tokens behind one path of the config, as token files in order."""

    name: str  # as in `data.path=books`
    parts: Sequence[tuple[TokenFile, Summary]]
    stamps: Mapping[TokenFile, list[int]]  # at the time of the summaries
    splits: "Mapping[str, Source]" = field(default_factory=dict)  # as in `Files`

    @property
    def identity(self) -> tuple[int, int, int]:
        """The same for the same tokens, wherever their files are and whatever the format."""
        summary = self.summary
        return summary.tokens, summary.checksum, summary.prompt_tokens

    @property
    def summary(self) -> Summary:
        return functools.reduce(Summary.then, (summary for _, summary in self.parts), Summary())

    @functools.cached_property
    def has_conversations(self) -> bool:
        return self.summary.prompt_tokens > 0 and any(m.chat_template for m in self.metas())

    def metas(self) -> Iterator[Meta]:
        """Of the parts that Lockstep wrote."""
        return filter(None, (read_meta(file) for file, _ in self.parts if isinstance(file, Path)))


class Span(NamedTuple):
    file: TokenFile
    start: int
    stop: int


class Stream:
    """Ranges of token files, joined."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = [span for span in spans if span.start < span.stop]
        self.starts = [0, *accumulate(span.stop - span.start for span in self.spans)]

    def __len__(self) -> int:
        return self.starts[-1]

    def between(self, start: int, stop: int) -> Iterator[Span]:
        """Where the stream's tokens from `start` to `stop` lie."""
        number = bisect_right(self.starts, start) - 1
        while start < stop:
            span, end = self.spans[number], min(stop, self.starts[number + 1])
            shift = span.start - self.starts[number]
            yield Span(span.file, start + shift, end + shift)
            start, number = end, number + 1

    def split(self, shares: Sequence[float]) -> list["Stream"]:
        sums = [Fraction(0), *accumulate(map(Fraction, shares))]
        edges = [round(len(self) * part / sums[-1]) for part in sums]
        return [Stream(self.between(start, stop)) for start, stop in pairwise(edges)]


class TokenFiles:
    def __init__(self, sources: Iterable[Source]) -> None:
        self.open = functools.lru_cache(MAX_OPEN)(open_tokens)
        self.known = {
            file: (summary, source.stamps[file])
            for source in sources
            for file, summary in source.parts
        }

    def check_unchanged(self, file: TokenFile) -> None:
        """Call this after reading from `file`. It takes one `fstat` for each of its descriptors.

        `touch` and `chmod` change a stamp too, so a small file is then read through again. That
        would stall every rank on a large one, which goes by its size and modification time.
        """
        dataset, (summary, then) = self.open(file), self.known[file]
        if (now := token_stamp(dataset)) == then:
            return
        sizes, modified = slice(0, None, 3), slice(1, None, 3)
        if now[sizes] != then[sizes]:
            is_same = False
        elif sum(now[sizes]) <= MAX_REREAD:
            is_same = _summary_of(dataset, lambda _: None) == summary
        else:
            is_same = now[modified] == then[modified]
        if not is_same:
            raise RunError(
                f"{data_path(file)} was changed while the run was reading it; restore it, and "
                "resume from the last checkpoint"
            )
        self.known[file] = summary, now


def _is_wider_than_16_bits(head: bytes) -> bool:
    """Read as uint16, every second value is then the upper half of an id, which is nearly 0."""
    halves = np.frombuffer(head, "<u2")
    return len(halves) >= 16 and bool(halves[1::2].max() < 4 <= halves[::2].max())
