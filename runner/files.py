"""Where files go, and writing them so that a crash leaves the old content or the new."""

import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        sync(temporary)
        temporary.replace(path)
    except OSError as error:
        error.filename = str(path)  # a failed write names no file
        raise
    finally:
        temporary.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class PathGuard:
    """Notices when a file or folder is deleted, even if another one has taken its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)  # so that its inode number isn't reused
        self._identity = path.stat()

    def is_lost(self) -> bool:
        try:
            return not os.path.samestat(self.path.stat(), self._identity)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                return True
            raise

    def close(self) -> None:
        os.close(self._descriptor)


def output_problems(key: str, path: str | None, *, folder: bool = False) -> Iterator[str]:
    """Why a file, or a `folder`, could not be written at `path`. Called before the work."""
    if path is None:
        return
    target = Path(path).expanduser().absolute()
    nearest = next(place for place in (target, *target.parents) if os.path.exists(place))  # noqa: PTH110
    if nearest == target and nearest.is_dir() != folder:
        found, wanted = ("file", "folder") if folder else ("folder", "file")
        yield f"{key}={path} is a {found}; name a {wanted}"
    elif nearest != target and not nearest.is_dir():
        yield f"{key}={path}: {nearest} is a file, not a folder"
    elif not os.access(nearest, os.W_OK):
        yield f"{key}={path}: {nearest} may not be written to"


def cache_folder(chosen: str | None = None) -> Path:
    """The `chosen` folder, or else $LOCKSTEP_CACHE, or else ~/.cache/lockstep."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lockstep")
    return Path(chosen or os.environ.get("LOCKSTEP_CACHE") or default).expanduser().absolute()
