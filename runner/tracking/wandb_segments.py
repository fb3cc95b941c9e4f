"""Mending the offline segments that a kill leaves behind.

`wandb sync` stops at a segment that is empty or ends in half a record, and uploads none of the
later ones. A segment's `.wandb` file is a LevelDB log: blocks of chunks, and a record is one chunk
or a series of them.
"""

import contextlib
import os
import shutil
import struct
from pathlib import Path
from typing import BinaryIO

MAGIC = b":W&B\xe1\xbe\x00"
BLOCK_BYTES = 2**15
CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
KINDS_THAT_END_A_RECORD = (1, 4)


def repair_segments(folder: Path) -> None:
    """Cut each back to its whole records, and remove those that have none."""
    for segment in folder.glob("offline-run-*"):
        with contextlib.suppress(OSError):
            log = next(segment.glob("*.wandb"), None)
            if log is None or not _mend(log):
                shutil.rmtree(segment)


def _mend(log: Path) -> bool:
    """Whether anything is left. A format that we don't know stays as it is."""
    with log.open("r+b") as file:
        if (magic := file.read(len(MAGIC))) != MAGIC:
            return bool(magic)
        size = file.seek(0, os.SEEK_END)
        for start in reversed(range(0, size, BLOCK_BYTES)):
            if end := _end_of_last_record(file, start):
                if end < size:
                    file.truncate(end)
                return True
    return False


def _end_of_last_record(file: BinaryIO, block_start: int) -> int:
    """Or 0, if none ends in this block."""
    file.seek(block_start)
    block, at, end = file.read(BLOCK_BYTES), 0 if block_start else len(MAGIC), 0
    while at + CHUNK_HEADER.size <= len(block):
        _, length, kind = CHUNK_HEADER.unpack_from(block, at)
        at += CHUNK_HEADER.size + length
        if kind in KINDS_THAT_END_A_RECORD and at <= len(block):
            end = block_start + at
    return end
