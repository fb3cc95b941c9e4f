"""Reading xz and bzip2 files of several streams, as `cat`, pixz and pbzip2 write them.

Python's own readers take a later stream that is damaged near its start for trailing garbage, and
end the file there without an error.
"""

import bz2
import functools
import io
import lzma
from collections.abc import Callable
from typing import Any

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
