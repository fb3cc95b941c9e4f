"""A data set while it is being written: hidden from readers, and able to go on after a kill."""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
    beside,
    write_index,
)
from runner.errors import InputError
from runner.files import sync, write_atomically

log = logging.getLogger(__name__)

ENDS, STATE = ".ends", "state.json"


class InputPosition(NamedTuple):
    """How far the input is read: the number of a file, and a count of its pieces."""

    file: int = 0
    chunks: int = 0


class Encoded(NamedTuple):
    """Some tokens, and where among them documents end and prompts start and stop."""

    tokens: NDArray[Any]
    ends: NDArray[np.int64]
    prompt_edges: NDArray[np.int64]


class State(BaseModel):
    recipe: str
    place: InputPosition = InputPosition()
    sizes: dict[str, int] = {}


class IndexedWriter:
    """Files that only grow, and a record of the last moment at which they were in step."""

    def __init__(self, folder: Path, meta: Meta, dtype: np.dtype[Any]) -> None:
        self.folder, self.meta, self.dtype = folder, meta, dtype
        folder.mkdir(exist_ok=True)
        self.files = {name: (folder / name).open("ab") for name in (BIN, ENDS, PROMPTS)}
        state = self._usable_state() or State(recipe=meta.recipe)
        self.place = state.place
        for name, file in self.files.items():
            file.seek(file.truncate(state.sizes.get(name, 0)))

    @property
    def tokens(self) -> int:
        return self.files[BIN].tell() // self.dtype.itemsize

    def append(self, encoded: Encoded, place: InputPosition) -> None:
        self.files[ENDS].write((encoded.ends + self.tokens).astype(OFFSET).tobytes())
        self.files[PROMPTS].write((encoded.prompt_edges + self.tokens).astype(OFFSET).tobytes())
        self.files[BIN].write(encoded.tokens.astype(self.dtype, copy=False).tobytes())
        self.place = place

    def save(self) -> None:
        """Make all that was appended safe from a crash."""
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in self.files.items()}
        state = State(recipe=self.meta.recipe, place=self.place, sizes=sizes)
        write_atomically(self.folder / STATE, state.model_dump_json())

    def publish(self, prefix: Path) -> None:
        """The old index goes first and the new one comes last, as nothing opens without one."""
        self.save()
        write_index(self.folder / IDX, FileArray(OpenFile(self.folder / ENDS), OFFSET), self.dtype)
        sync(self.folder / IDX)
        prompts = self.files[PROMPTS].tell() // (2 * OFFSET.itemsize)
        meta = self.meta.model_copy(update={"tokens": self.tokens, "prompts": prompts})
        write_atomically(self.folder / META, meta.model_dump_json(indent=2) + "\n")
        for suffix in (IDX, PROMPTS):
            beside(prefix, suffix).unlink(missing_ok=True)
        for suffix in (META, BIN, PROMPTS, IDX) if prompts else (META, BIN, IDX):
            (self.folder / suffix).replace(beside(prefix, suffix))
        sync(prefix.parent)
        self.discard()

    def discard(self) -> None:
        self.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        for file in self.files.values():
            with contextlib.suppress(OSError):  # what a full disk refuses is beyond the state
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
    """Wait until no other process writes `prefix`. The system frees a dead holder's lock."""
    lock, folder = (prefix.with_name(f".{prefix.name}.{end}") for end in ("lock", "draft"))
    while True:
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            file = lock.open("a")
        except OSError as error:
            raise InputError(
                f"tokens can't be written to {prefix.parent} ({error.strerror}); "
                "choose another place with data.cache_dir, or with prepare.out"
            ) from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("waiting for another process that is tokenizing the same data")
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:  # a file system without locks: each writer makes the same bytes
                folder = Path(f"{folder}.{secrets.token_hex(4)}")
            if _is_still_at(lock, file.fileno()):
                try:
                    yield folder
                finally:
                    lock.unlink(missing_ok=True)
                return


def _is_still_at(path: Path, descriptor: int) -> bool:
    """A holder deletes the lock's file on leaving, and a lock on a deleted file guards nothing."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
