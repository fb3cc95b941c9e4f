"""A data set while it is being written: hidden from readers, and able to resume after a kill."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from runner.data.indexed import (
    BIN,
    IDX,
    META,
    OFFSET,
    PROMPTS,
    FileArray,
    Meta,
    OpenFile,
    Skipped,
    beside,
    crc32,
    write_index,
)
from runner.errors import InputError
from runner.files import sync, write_atomically

log = logging.getLogger(__name__)

ENDS, STATE = ".ends", "state.json"


class InputPosition(NamedTuple):
    """How far the input is read: the number of a file, and a count of its chunks."""

    file: int = 0
    chunks: int = 0


class Encoded(NamedTuple):
    """Some tokens, and where among them documents end and prompts start and stop."""

    tokens: NDArray[Any]
    ends: NDArray[np.int64]
    prompt_edges: NDArray[np.int64]
    chat_template: str = ""  # as in `Meta`
    skipped: Sequence[str] = ()  # the fault of each bad record
    extra_records: int = 0  # as in `Meta`


class State(BaseModel):
    recipe: str
    place: InputPosition = InputPosition()
    sizes: dict[str, int] = {}
    chat_template: str = ""
    skipped: Skipped = Skipped()
    extra_records: int = 0


class IndexedWriter:
    """Appends to three files, and records their sizes at each save, to resume from there."""

    def __init__(self, folder: Path, meta: Meta, dtype: np.dtype[Any]) -> None:
        self.folder, self.meta, self.dtype = folder, meta, dtype
        folder.mkdir(exist_ok=True)
        self.files = {name: (folder / name).open("ab") for name in (BIN, ENDS, PROMPTS)}
        state = self._usable_state() or State(recipe=meta.recipe)
        self.place, self.chat_template = state.place, state.chat_template
        self.skipped, self.extra_records = state.skipped, state.extra_records
        for name, file in self.files.items():
            file.seek(file.truncate(state.sizes.get(name, 0)))

    @property
    def tokens(self) -> int:
        return self.files[BIN].tell() // self.dtype.itemsize

    def append(self, encoded: Encoded, place: InputPosition) -> None:
        self.files[ENDS].write((encoded.ends + self.tokens).astype(OFFSET).tobytes())
        self.files[PROMPTS].write((encoded.prompt_edges + self.tokens).astype(OFFSET).tobytes())
        self.files[BIN].write(encoded.tokens.astype(self.dtype, copy=False).tobytes())
        self.place, self.chat_template = place, encoded.chat_template or self.chat_template
        self.skipped = self.skipped.then(Skipped.of(encoded.skipped))
        self.extra_records += encoded.extra_records

    def save(self) -> None:
        """Make all that was appended safe from a crash."""
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in self.files.items()}
        state = State(
            recipe=self.meta.recipe,
            place=self.place,
            sizes=sizes,
            chat_template=self.chat_template,
            skipped=self.skipped,
            extra_records=self.extra_records,
        )
        write_atomically(self.folder / STATE, state.model_dump_json())

    def publish(self, prefix: Path) -> None:
        """Move the files to `prefix`. No reader opens them without the index, so that is last."""
        self.save()
        write_index(self.folder / IDX, FileArray(OpenFile(self.folder / ENDS), OFFSET), self.dtype)
        sync(self.folder / IDX)
        prompts = self.files[PROMPTS].tell() // (2 * OFFSET.itemsize)
        suffixes = (BIN, PROMPTS, IDX) if prompts else (BIN, IDX)
        found = {
            "tokens": self.tokens,
            "prompts": prompts,
            "chat_template": self.chat_template,
            "skipped": self.skipped,
            "extra_records": self.extra_records,
            "crc32": {suffix: crc32(self.folder / suffix) for suffix in suffixes},
        }
        meta = self.meta.model_copy(update=found)
        write_atomically(self.folder / META, meta.model_dump_json(indent=2) + "\n")
        for suffix in (IDX, PROMPTS):
            beside(prefix, suffix).unlink(missing_ok=True)
        for suffix in (META, *suffixes):
            (self.folder / suffix).replace(beside(prefix, suffix))
        sync(prefix.parent)
        self.discard()

    def discard(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        for file in self.files.values():
            with contextlib.suppress(OSError):  # only unsaved bytes can fail to be flushed
                file.close()

    def _usable_state(self) -> State | None:
        with contextlib.suppress(OSError, ValidationError):
            state = State.model_validate_json((self.folder / STATE).read_bytes())
            whole = all(file.tell() >= state.sizes[name] for name, file in self.files.items())
            if whole and state.recipe == self.meta.recipe:
                return state
        (self.folder / STATE).unlink(missing_ok=True)
        return None


@contextlib.contextmanager
def lock_for_writing(prefix: Path) -> Iterator[Path]:
    """Wait until no other process writes `prefix`, and yield the folder for its draft."""
    path, folder = (prefix.with_name(f".{prefix.name}.{end}") for end in ("lock", "draft"))
    lock = filelock.FileLock(path)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("waiting for another process that is tokenizing the same data")
            lock.acquire()
    except OSError as error:
        raise InputError(
            f"tokens can't be written to {prefix.parent} ({error.strerror}); "
            "choose another place with data.cache_dir, or with prepare.out"
        ) from error
    try:
        yield folder
    finally:
        path.unlink(missing_ok=True)  # filelock tries again when it finds its file deleted
        lock.release()
