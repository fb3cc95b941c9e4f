"""The counts, checksum and range of a data set's tokens, computed once and then cached.

The cache's folder, and remembered facts about files, so that unchanged ones aren't reread.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.cache_folder import cache_folder
from runner.config.data import DataConfig
from runner.data.indexed import CHUNK, FORMAT_VERSION, IndexedDataset
from runner.data.raw_tokens import RawTokens, TokenFile, open_tokens
from runner.errors import InputError
from runner.files import write_atomically
from runner.progress import Advance, showing_progress


class NotCachedError(Exception):
    """A result isn't cached, and the cache was opened with `fills=False`."""


def digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def stamp(*paths: Path) -> list[int]:
    """Each file's size and times, which change when its content does."""
    try:
        return stamp_of(path.stat() for path in paths)
    except OSError as error:
        raise InputError(f"{error.filename} can't be read: {error.strerror}") from error


def stamp_of(states: Iterable[os.stat_result]) -> list[int]:
    return [fact for s in states for fact in (s.st_size, s.st_mtime_ns, s.st_ctime_ns)]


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


# The checksum is the sum of token i × BASE ** i. Unlike a hash, that of joined data follows from
# those of its parts, so it doesn't depend on how the tokens are shared out between files.
BASE, MODULUS = 0x9E3779B97F4A7C15, 2**64


class Summary(NamedTuple):
    tokens: int = 0
    checksum: int = 0
    lowest: int = 0  # the lowest id, if any is negative
    highest: int = 0
    documents: int = 0
    prompt_tokens: int = 0

    def then(self, other: "Summary") -> "Summary":
        """The summary of these tokens followed by the `other`'s."""
        return Summary(
            self.tokens + other.tokens,
            (self.checksum + other.checksum * pow(BASE, self.tokens, MODULUS)) % MODULUS,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.documents + other.documents,
            self.prompt_tokens + other.prompt_tokens,
        )


def summarize(file: TokenFile, advance: Advance) -> Summary:
    if isinstance(dataset := open_tokens(file), IndexedDataset):
        dataset.check_content()
    return summary_of(dataset, advance)


def summary_of(dataset: IndexedDataset | RawTokens, advance: Advance) -> Summary:
    """A file of bare ids counts as one document."""
    summary = Summary(documents=1)
    if isinstance(dataset, IndexedDataset):
        dataset.check_index()
        edges = dataset.prompt_edges.chunks() if dataset.prompt_edges else ()
        summary = Summary(
            documents=max(len(dataset.document_starts) - 1, 0),
            prompt_tokens=sum(int((chunk[1::2] - chunk[::2]).sum()) for chunk in edges),
        )
    powers = np.full(min(CHUNK, len(dataset.tokens)), BASE, np.uint64).cumprod()
    for ids in dataset.tokens.chunks():
        checksum = int(ids.astype(np.uint64) @ powers[: len(ids)])
        summary = summary.then(Summary(len(ids), checksum, int(ids.min()), int(ids.max())))
        advance(ids.nbytes)
    return summary
