"""The cache's folder: `tokens/` has indexed data sets, and `notes/` what was learned about files.

A note holds while its file's stamp (size and times) is unchanged, so a warm start reads no data.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.data import DataConfig
from runner.data.indexed import FORMAT_VERSION
from runner.data.token_files import stamp_of
from runner.errors import InputError
from runner.files import cache_folder, write_atomically
from runner.progress import Advance, showing_progress


class NotCachedError(Exception):
    """A result isn't cached, and the cache was opened with `fills=False`."""


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def stamp(path: Path) -> list[int]:
    try:
        return stamp_of([path.stat()])
    except OSError as error:
        raise InputError(f"{error.filename} can't be read: {error.strerror}") from error


@dataclass(frozen=True)
class TokenCache:
    folder: Path
    fills: bool = True

    @classmethod
    def of(cls, data: DataConfig, *, fills: bool = True) -> "TokenCache":
        return cls(cache_folder(data.cache_dir), fills)

    def prefix(self, key: str) -> Path:
        return self.folder / "tokens" / key

    def recall(
        self,
        topic: object,
        stamps: dict[Path, list[int]],
        compute: Callable[[Path, Advance], Any],
    ) -> dict[Path, Any]:
        """`compute` of each path, which is called only if the path's stamp is new for `topic`."""
        notes = functools.cache(lambda folder: _read(self._notes_file(topic, folder)))
        answers, new = {}, dict[Path, dict[str, Any]]()
        for path, now in stamps.items():
            then, answer = notes(path.parent).get(path.name, (None, None))
            if then == now:
                answers[path] = answer
        missing = [path for path in stamps if path not in answers]
        if missing and not self.fills:
            raise NotCachedError
        try:
            size = sum(stamps[path][0] for path in missing)
            with showing_progress("checking", size, in_bytes=True) as advance:
                for path in missing:
                    answers[path] = compute(path, advance)
                    new.setdefault(path.parent, {})[path.name] = stamps[path], answers[path]
        finally:
            for folder, lines in new.items():
                _add(self._notes_file(topic, folder), lines)
        return answers

    def _notes_file(self, topic: object, folder: Path) -> Path:
        """One file of notes for each folder of data, since a corpus may have a million files."""
        name = digest([FORMAT_VERSION, topic, str(folder.resolve())])
        return self.folder / "notes" / f"{name}.json"


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return {}


def _add(file: Path, lines: dict[str, Any]) -> None:
    """A note that is lost, to a race or a read-only disk, only costs another reading."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(_read(file) | lines))
