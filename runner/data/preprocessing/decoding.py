"""From a file's bytes to its text, whatever its compression, encoding and line ends."""

import bz2
import contextlib
import io
import json
import lzma
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from runner.errors import InputError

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
        with self._reporting_faults():
            data = _decompressed(file, path)
            head: bytes = data.peek(HEAD_BYTES)[:HEAD_BYTES]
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


def _decompressed(file: io.BufferedReader, path: Path) -> Any:
    if file.peek().startswith((b"\xfd7zXZ\0", b"BZh")):
        return io.BufferedReader(_StrictStreams(file))
    # pzstd's files begin with a frame by which xopen can't tell that they are zstd.
    is_zstd = path.suffix.lower() in (".zst", ".zstd")
    return xopen(file, "rb", threads=0, format="zst" if is_zstd else None)


class _StrictStreams(io.RawIOBase):
    """An xz or bzip2 file, which has several streams if `cat`, pixz or pbzip2 wrote it.

    `lzma.open` and `bz2.open` take padding, or a later stream whose start is damaged, for the end
    of the file, and so drop the rest without an error.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        self.file, self.is_bzip2 = file, file.peek().startswith(b"BZh")
        self.stream = self._new_stream()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            block = b""
            if self.stream.eof:
                block = self.stream.unused_data
                while not (block := block.lstrip(b"\0")):  # padding
                    if not (block := self.file.read1()):
                        return 0
                self.stream = self._new_stream()
            elif self.stream.needs_input and not (block := self.file.read1()):
                raise EOFError("its last stream has no end")
            if data := self.stream.decompress(block, len(buffer)):
                buffer[: len(data)] = data
                return len(data)

    def _new_stream(self) -> bz2.BZ2Decompressor | lzma.LZMADecompressor:
        return bz2.BZ2Decompressor() if self.is_bzip2 else lzma.LZMADecompressor(lzma.FORMAT_XZ)
