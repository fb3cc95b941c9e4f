"""Repairing the offline segments (one `offline-run-*` folder a launch) that a kill has truncated.

`wandb sync` stops at a segment that is empty or ends in half a record, and uploads none of the
later ones. A segment's `.wandb` file is a LevelDB log: blocks of chunks, and a record is one chunk
or a series of them.

wandb offers no call that repairs one. Deleting the segment and logging its rows again would need no
knowledge of the format, but a preempted job has only seconds, too few for a whole launch's rows.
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
            if log is None or not _truncate(log):
                shutil.rmtree(segment)


def _truncate(log: Path) -> bool:
    """Cut off a partial record, and return whether any is left. An unknown format is untouched."""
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
    """The offset at which the last whole record in this block ends, or 0 if none does."""
    file.seek(block_start)
    block, at, end = file.read(BLOCK_BYTES), 0 if block_start else len(MAGIC), 0
    while at + CHUNK_HEADER.size <= len(block):
        _, length, kind = CHUNK_HEADER.unpack_from(block, at)
        at += CHUNK_HEADER.size + length
        if kind in KINDS_THAT_END_A_RECORD and at <= len(block):
            end = block_start + at
    return end
