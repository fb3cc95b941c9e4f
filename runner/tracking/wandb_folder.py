"""A run's `wandb/` folder: the files that rank 0 and the wandb worker share, and offline segments.

Each offline launch writes one segment, an `offline-run-*` folder, which a kill may truncate.
`wandb sync` stops at a segment that is empty or ends in half a record, and uploads none of the
later ones, so `repair_segments` cuts such ends off. A segment's `.wandb` file is a LevelDB log:
blocks of chunks, where a record is one chunk or a series of them.

wandb offers no call that repairs one. Deleting the segment and logging its rows again would need no
knowledge of the format, but a preempted job has only seconds, too few for a whole launch's rows.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import struct
from pathlib import Path
from typing import BinaryIO

from runner.config.migrations import unrecorded_wandb_mode
from runner.files import write_atomically

MAGIC = b":W&B\xe1\xbe\x00"
BLOCK_BYTES = 2**15
CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
KINDS_THAT_END_A_RECORD = (1, 4)


class WandbFolder:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "wandb"
        self.worker_input = self.path / "courier.json"  # the arguments of `wandb.init`, and more
        self.log = self.path / "courier.log"
        self.samples = self.path / "samples.jsonl"
        self._id = self.path / "run_id"
        self._project = self.path / "agent_project"  # ENTITY/PROJECT, if `wandb agent` chose it
        self._delivered = self.path / "delivered_step"
        self._mode = self.path / "mode"

    def run_id(self) -> str:
        """The same id at every restart, which is what makes the restarts one wandb run."""
        return self.saved_id() or self.start_new_run()

    def saved_id(self) -> str:
        return self._id.read_text().strip() if self._id.exists() else ""

    def start_new_run(self, run_id: str | None = None) -> str:
        """From now on log to another wandb run, which has none of the steps yet."""
        self.mark_delivered(0)
        write_atomically(self._id, run_id or secrets.token_hex(6))
        return self.saved_id()

    def last_mode(self) -> str | None:
        """The mode of the last launch that used wandb."""
        if self._mode.is_file():
            return self._mode.read_text().strip()
        return unrecorded_wandb_mode(self.path)

    def save_mode(self, mode: str) -> None:
        write_atomically(self._mode, mode)

    def agent_project(self) -> tuple[str | None, str | None]:
        """The entity and the project in which `wandb agent` made the run, if it did."""
        text = self._project.read_text() if self._project.exists() else ""
        entity, _, project = text.partition("/")
        return entity or None, project or None

    def save_agent_project(self, entity: str | None, project: str) -> None:
        write_atomically(self._project, f"{entity or ''}/{project}")

    def delivered(self) -> int:
        """The step up to which the server, or a segment that awaits `wandb sync`, has all rows."""
        try:
            return int(self._delivered.read_text())
        except (FileNotFoundError, ValueError):
            return 0

    def mark_delivered(self, step: int) -> None:
        write_atomically(self._delivered, str(step))

    def mark_segments_synced(self) -> None:
        """Leave the marker files by which `wandb sync` knows to skip the offline segments."""
        for segment in self.path.glob("offline-run-*/*.wandb"):
            segment.with_suffix(".wandb.synced").touch()

    def offline_hint(self) -> str:
        folder = shlex.quote(str(self.path))
        return (
            f"view with `wandb leet {folder}`, upload with `wandb sync {folder}/offline-run-*`, "
            "or go online with wandb.mode=online"
        )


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
