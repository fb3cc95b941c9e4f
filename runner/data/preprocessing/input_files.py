"""From a path in the config to the files that it stands for, in an order that never varies."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runner.config.data import matches
from runner.data.indexed import BIN, IDX, META, PROMPTS, beside
from runner.data.preprocessing.documents import format_of
from runner.errors import InputError

log = logging.getLogger(__name__)

ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


class Found(NamedTuple):
    """One of the two lists is empty."""

    documents: list[Path]
    prefixes: list[Path]


def find(key: str, path: str) -> Found:
    files, left_out = set(), []
    for match in matches(path):
        if not match.is_dir():
            files.add(match)
            continue
        for file in _walk(match):
            if _is_data(file):
                files.add(file)
            else:
                left_out.append(file)
    if left_out := sorted(set(left_out) - files):
        log.warning(
            "%s=%s: left out %d file(s) that don't look like data, such as %s; a glob takes any",
            *(key, path, len(left_out), left_out[0]),
        )
    ordered = sorted(files, key=lambda file: unicodedata.normalize("NFC", str(file)).split("/"))
    documents = [file for file in ordered if not _is_indexed(file)]
    prefixes = [file.with_suffix("") for file in ordered if _is_indexed(file)]
    if not files:
        raise InputError(f"{key}={path} holds no text, JSON Lines, Parquet or .bin/.idx files")
    if documents and prefixes:
        raise InputError(
            f"{key}={path} holds both documents ({documents[0]}) and tokens ({prefixes[0]}.bin), "
            "which may be the same data twice; name one kind by a glob or a prefix"
        )
    if odd := [file for file in documents if not file.is_file()]:
        raise InputError(f"{key}={path}: {odd[0]} is a pipe, a device or a broken link, not a file")
    return Found(documents, list(dict.fromkeys(prefixes)))


def _walk(folder: Path) -> Iterator[Path]:
    """Files at any depth, less those that systems and editors leave behind."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} can't be read: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link back to where we were
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def _is_data(file: Path) -> bool:
    known = format_of(file) is not None or _is_indexed(file)
    return known and file.stem.lower() not in ABOUT_THE_DATA


def _is_indexed(file: Path) -> bool:
    if file.suffix.lower() in (META, PROMPTS):
        return beside(file.with_suffix(""), IDX).exists()
    return file.suffix.lower() in (BIN, IDX)
