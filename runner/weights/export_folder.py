"""Filling an export's folder so that an interrupted export can simply be repeated.

Files are written to a hidden subfolder, and moved up once all of them are on the disk. The folder
itself is never renamed, as it may be a mount point or the user's working directory.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from runner.checkpoint.finding import UNFINISHED
from runner.errors import InputError, RunError
from runner.files import sync, write_atomically

# Both are in the hidden subfolder.
LOCK = ".lock"
MOVING = ".moving"  # lists the files that are being moved up


def is_free(out: Path) -> bool:
    """Whether `out` holds nothing but what an interrupted export left behind."""
    return not out.is_dir() or {path.name for path in out.iterdir()} <= _leftovers(out)


@contextlib.contextmanager
def staging(out: Path, last: str) -> Iterator[None]:
    """Write to `out / UNFINISHED` in this block. Its files then move up, ending with `last`."""
    existed, hidden = out.exists(), out / UNFINISHED
    try:
        hidden.mkdir(parents=True, exist_ok=True)
        lock = FileLock(hidden / LOCK)
        lock.acquire(timeout=0)
        try:
            if not is_free(out):  # it may have been filled while this job was queued
                raise InputError(f"export.out={out} is not empty; name a new folder")
            _remove_leftovers(out)
            yield
            _move_up(hidden, last)
        finally:
            _remove_leftovers(out)
            lock.release()
            shutil.rmtree(hidden, ignore_errors=True)
    except Timeout as error:
        raise InputError(f"export.out={out} is being written by another export") from error
    except OSError as error:
        raise write_failure(out, error) from error
    finally:
        if not existed and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def write_failure(out: Path, cause: OSError) -> RunError:
    return RunError(f"writing export.out={out} failed: {cause}. The same command starts over")


def _move_up(hidden: Path, last: str) -> None:
    files = sorted(hidden.glob("[!.]*"), key=lambda path: path.name == last)
    for path in files:
        sync(path)
    write_atomically(hidden / MOVING, "\n".join(path.name for path in files))
    for path in files:
        path.rename(hidden.parent / path.name)
    sync(hidden.parent)
    (hidden / MOVING).unlink()


def _leftovers(out: Path) -> set[str]:
    moving = out / UNFINISHED / MOVING
    moved = moving.read_text("utf-8").splitlines() if moving.is_file() else []
    return {UNFINISHED, *moved}


def _remove_leftovers(out: Path) -> None:
    names = _leftovers(out) - {UNFINISHED}
    moved = [path for path in out.iterdir() if path.name in names]
    for path in (*moved, *(path for path in (out / UNFINISHED).iterdir() if path.name != LOCK)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
