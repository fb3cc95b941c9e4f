"""From a file's bytes to its text, whatever its compression, byte-order mark and line ends."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zstandard

from runner.errors import InputError

GZIP = b"\x1f\x8b"
ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, or the header that pzstd writes first
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}


def read_text(
    file: io.BufferedReader, path: Path, size: int, *, by_line: bool = False
) -> Iterator[tuple[int, str]]:
    """Blocks of `size` characters, or lines of at most that, each with its first line's number."""
    line = 1
    try:
        with _decoded(_decompressed(file), path) as text:
            while block := text.readline(size) if by_line else text.read(size):
                if not block.isascii():
                    block.encode()  # bytes that didn't decode are lone surrogates, and fail here
                yield line, block
                line += 1 if by_line else block.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeEncodeError):
            line += error.object.count("\n", 0, error.start)
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16. Save the file as UTF-8, or convert "
            "it from its encoding, as in `iconv -f WINDOWS-1252 -t UTF-8`"
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError) as error:
        raise InputError(
            f"{path}, line {line}: the compressed file is cut short or damaged ({error}); "
            "copy it again"
        ) from error


def _decompressed(file: io.BufferedReader) -> io.BufferedReader:
    if file.peek().startswith(GZIP):
        return io.BufferedReader(gzip.GzipFile(fileobj=file))
    return io.BufferedReader(_ZstdFile(file)) if file.peek().startswith(ZSTD) else file


def _decoded(file: io.BufferedReader, path: Path) -> io.TextIOWrapper:
    head = file.peek()[:1024]
    encoding = json.detect_encoding(head)  # by the byte-order mark, or else by where zeros are
    what = next((what for magic, what in NOT_TEXT.items() if head.startswith(magic)), None)
    if what or "\0" in head.decode(encoding, errors="ignore"):
        raise InputError(
            f"{path} is {what or 'a binary file, or text with NUL characters'}. Data must be text "
            "or JSON Lines (plain, gzip or zstd), Parquet, or a .bin/.idx pair"
        )
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(file, encoding, errors)


class _ZstdFile(io.RawIOBase):
    """The library's own reader ends in silence where a file is cut short."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.file, self.ready = file, memoryview(b"")
        self.library = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self.frame = self.library.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.ready:
            # Little at a time, as a byte can stand for 30,000.
            if not (data := self.frame.unused_data or self.file.read(4096)):
                if self.frame.eof:
                    return 0
                raise EOFError("it ends inside a frame")
            if self.frame.eof:
                self.frame = self.library.decompressobj()
            self.ready = memoryview(self.frame.decompress(data))
        size = min(len(buffer), len(self.ready))
        buffer[:size], self.ready = self.ready[:size], self.ready[size:]
        return size
