"""From a file's bytes to its text, whatever its compression, encoding and line ends.

Reading xz and bzip2 files of several streams, as `cat`, pixz and pbzip2 write them.

Python's own readers take a later stream that is damaged near its start for trailing garbage, and
end the file there without an error.
"""

import bz2
import contextlib
import functools
import io
import json
import lzma
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from runner.errors import InputError

Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor

BY_MAGIC: dict[bytes, Callable[[], Decompressor]] = {
    b"\xfd7zXZ\0": functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ),
    b"BZh": bz2.BZ2Decompressor,
}


class ConcatenatedStreams(io.RawIOBase):
    """Anything between or after the streams is an error, except padding with zeros."""

    def __init__(self, file: io.BufferedReader, new_stream: Callable[[], Decompressor]) -> None:
        self.file, self.new_stream, self.stream = file, new_stream, new_stream()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self.stream.eof:
                if not (block := self._start_of_next_stream()):
                    return 0
                self.stream = self.new_stream()
            elif not self.stream.needs_input:
                block = b""
            elif not (block := self.file.read1()):
                raise EOFError("its last stream has no end")
            if data := self.stream.decompress(block, len(buffer)):
                buffer[: len(data)] = data
                return len(data)

    def _start_of_next_stream(self) -> bytes:
        block = self.stream.unused_data
        while not block.lstrip(b"\0"):
            if not (block := self.file.read1()):
                break
        return block.lstrip(b"\0")


def open_concatenated(file: io.BufferedReader) -> io.BufferedReader | None:
    """The decompressed content, or None if the file is neither xz nor bzip2."""
    for magic, new_stream in BY_MAGIC.items():
        if file.peek().startswith(magic):
            return io.BufferedReader(ConcatenatedStreams(file, new_stream))
    return None


HEAD_BYTES = 4096
NOT_UNICODE = (
    "this is not UTF-8 or UTF-16. Save the file as UTF-8, or convert it from its encoding, as in "
    "`iconv -f WINDOWS-1252 -t UTF-8`"
)
SURROGATE = re.compile("[\ud800-\udfff]")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """The file has no `name`, so that xopen goes by its content: downloads are often misnamed."""
    try:
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror or error}") from error


class TextFile:
    """The decompressed and decoded content of an open file. It can be read once."""

    def __init__(self, file: io.BufferedReader, path: Path) -> None:
        self.path, self.line = path, 1
        # pzstd's files begin with a frame by which xopen can't tell that they are zstd.
        is_zstd = path.suffix.lower() in (".zst", ".zstd")
        with self._reporting_faults():
            data = open_concatenated(file) or xopen(
                file, "rb", threads=0, format="zst" if is_zstd else None
            )
            head: bytes = data.peek(HEAD_BYTES)[:HEAD_BYTES]  # type: ignore[attr-defined]
        self.encoding = json.detect_encoding(head)
        self.head = head.decode(self.encoding, "replace")  # the start of the text
        self._text = io.TextIOWrapper(data, self.encoding)

    def escape_bad_bytes(self) -> None:
        """Read bytes that aren't UTF-8 as lone surrogates, so that they spoil one record alone."""
        if self.encoding.startswith("utf-8"):
            self._text.reconfigure(errors="surrogateescape")

    def lines(self, limit: int) -> Iterator[str]:
        """Lines, in parts of at most `limit` characters. `line` is the last part's line number."""
        with self._reporting_faults():
            while part := self._text.readline(limit):
                yield part
                if part[-1] == "\n":
                    self.line += 1

    @contextlib.contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            line = self.line + error.object.count(b"\n", 0, error.start)
            raise InputError(f"{self.path}, line {line}: {NOT_UNICODE}") from error
        except Exception as error:  # each decompressor has its own class of errors
            raise InputError(
                f"{self.path}, line {self.line}: the file is cut short or damaged ({error}); "
                "copy it again"
            ) from error
