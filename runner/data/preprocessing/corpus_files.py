"""Which files a run trains on, and which are held out by their names or by `data.valid`.

The built-in text: Python's help topics, and some of its standard library's source.
"""

import functools
import json
import logging
import sysconfig
import zlib
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset, Skipped
from runner.data.preprocessing.cache import TokenCache, digest
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.formats import ReadOptions
from runner.data.preprocessing.input_files import Found, find
from runner.data.preprocessing.scanning import Input, Scanner
from runner.data.preprocessing.split_names import SPLITS, TEST, TRAIN, VALID, splits_by_name
from runner.data.raw_tokens import RawFile, TokenFile, data_path
from runner.errors import InputError
from runner.files import write_atomically

MODULES = (
    "argparse calendar configparser dataclasses difflib enum fractions functools heapq inspect "
    "ipaddress pickle pprint queue random shutil statistics subprocess tempfile textwrap "
    "threading typing"
)
PARAGRAPHS_PER_DOCUMENT = 12


def builtin_documents() -> list[str]:
    """Short documents in a fixed, mixed order, so that every split has both prose and code."""
    library = Path(sysconfig.get_path("stdlib"))
    files = (library / f"{module}.py" for module in MODULES.split())
    texts = [*topics.values(), *(file.read_text("utf-8") for file in files if file.is_file())]
    documents = [
        "\n\n".join(paragraphs[start : start + PARAGRAPHS_PER_DOCUMENT])
        for paragraphs in (text.split("\n\n") for text in texts)
        for start in range(0, len(paragraphs), PARAGRAPHS_PER_DOCUMENT)
    ]
    return sorted(documents, key=lambda document: zlib.crc32(document.encode()))


def builtin_file(cache: TokenCache, fields: Fields) -> Path:
    """The documents as a file in the cache, so that they are tokenized like any others."""
    text = "".join(json.dumps({fields.text: document}) + "\n" for document in builtin_documents())
    path = cache.folder / "builtin" / f"{digest(text)}.jsonl"
    try:
        if not path.exists() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)
    except OSError as error:
        raise InputError(
            f"the cache {cache.folder} can't be written to ({error.strerror}); "
            "choose another place with data.cache_dir"
        ) from error
    return path


log = logging.getLogger(__name__)

FIRST_FEW = 100  # files of a path, and records of a file


class Files(NamedTuple):
    """The files behind one path of the config. One of the two lists is empty."""

    name: str
    documents: list[Input]
    tokens: list[TokenFile]
    splits: "Mapping[str, Files]" = {}  # the path's own validation and test files
    skipped: Skipped = Skipped()  # text files, each of which is a bad record

    @property
    def with_splits(self) -> "list[Files]":
        return [self, *self.splits.values()]


class CorpusFiles:
    def __init__(self, data: DataConfig, cache: TokenCache) -> None:
        self.data, self.cache, self.options = data, cache, ReadOptions.of(data)
        self.scanner = Scanner(cache, self.options)

    @functools.cached_property
    def held_out(self) -> dict[str, Files]:
        """The files of `data.valid`. A folder with several splits gives its validation files."""
        held_out = {}
        for name, path in self.data.valid.items():
            splits, _ = self._find(key := f"data.valid.{name}", path)
            split = next(split for split in (VALID, TEST, TRAIN) if split in splits)
            held_out[name] = self._scanned(f"{key}={path}", splits[split])
            if split != TRAIN:
                log.info("%s=%s takes %s", key, path, _listed(splits[split]))
        return held_out

    @functools.cached_property
    def training(self) -> list[Files]:
        """The files of `data.path`, less the documents that `data.valid` holds out."""
        if not self.data.paths:
            name, file = "the built-in text", builtin_file(self.cache, self.options.fields)
            scanner = Scanner(self.cache, self.options._replace(format="auto"))
            return [Files(name, scanner.inputs(name, [file]), [])]
        held_out = [file for files in self.held_out.values() for file in files.documents]
        training = []
        for files in map(self._split_up, self.data.paths):
            copies = self.scanner.copies(files.documents, held_out)
            kept = self.hold_out(files.name, {f.path: f.path in copies for f in files.documents})
            training.append(
                files._replace(documents=[f for f in files.documents if f.path in kept])
            )
        return training

    def check_fields_are_read(self, unread: dict[str, str]) -> None:
        """`unread` has the names of the fields by their config keys."""
        paths = [part for files in self.training for part in files.with_splits]
        paths += self.held_out.values()
        if any(files.tokens for files in paths):  # which may have been prepared with these keys
            return
        for limit in (FIRST_FEW, None):  # the first pass nearly always finds them
            inputs = [file for files in paths for file in files.documents[:limit]]
            read = self.scanner.fields_read(inputs, limit)
            if not (unread := {key: name for key, name in unread.items() if name not in read}):
                return
        raise InputError(
            f"no record of {paths[0].name} is read from "
            f"{' and '.join(f'{key}={name}' for key, name in unread.items())}; check the spelling. "
            "A prompt and a completion are read as a pair, and only with data.text_field=text"
        )

    def _split_up(self, path: str) -> Files:
        """A held-out split whose share is zero is left out unread."""
        name, splits = f"data.path={path}", {}
        found, ambiguous = self._find("data.path", path)
        if ambiguous and self.data.split[0]:
            self._check_are_held_out(name, ambiguous)
        for split, share in zip(SPLITS[1:], self.data.split[1:], strict=True):
            if split not in found:
                continue
            log.info(
                "%s: training leaves out %s%s; data.split_by_name=false trains on every file",
                *(name, _listed(found[split]), f", for {split}/loss" if share else ""),
            )
            if share:
                splits[split] = self._scanned(f"the {split} split of {name}", found[split])
        return self._scanned(name, found[TRAIN])._replace(splits=splits)

    def _check_are_held_out(self, name: str, ambiguous: list[Path]) -> None:
        named = {
            path.resolve()
            for files in self.held_out.values()
            for path in (*(file.path for file in files.documents), *map(data_path, files.tokens))
        }
        if unsettled := [file for file in ambiguous if file.resolve() not in named]:
            raise InputError(
                f"{name} has {_listed(Found(unsettled, []))}, named like held-out data, but no "
                "training split of the same naming beside it. Hold it out with data.valid.NAME="
                "its file, folder or glob, or train on every file with data.split_by_name=false"
            )

    def _find(self, key: str, path: str) -> tuple[dict[str, Found], list[Path]]:
        """The path's files by their splits, and those for training whose names are ambiguous."""
        found = find(key, path, self.options, held_out_too=self.data.split_by_name)
        paths = found.documents or [data_path(file) for file in found.tokens]
        named, ambiguous = splits_by_name(paths if self.data.split_by_name else [])
        splits = {split: Found([], []) for split in (TRAIN, *named.values())}
        for document in found.documents:
            splits[named.get(document, TRAIN)].documents.append(document)
        for file in found.tokens:
            splits[named.get(data_path(file), TRAIN)].tokens.append(file)
        return splits, ambiguous

    def _scanned(self, name: str, found: Found) -> Files:
        inputs = self.scanner.inputs(name, found.documents)
        skipped = Skipped.of([file.fault for file in inputs if file.fault])
        if inputs and skipped.count == len(inputs):
            raise InputError(f"{name} holds no text, and {skipped}")
        return Files(name, [f for f in inputs if not f.fault], found.tokens, skipped=skipped)

    def hold_out(self, name: str, is_held_out: dict[Path, bool]) -> set[Path]:
        """Returns the files to train on, and says which are left out."""
        held_out = [path for path, is_held in is_held_out.items() if is_held]
        if not held_out or not self.data.split[0]:
            return set(is_held_out)
        what = f"{len(held_out)} file(s) that data.valid holds out, such as {held_out[0]}"
        log.info("%s: training leaves out %s", name, what)
        return set(is_held_out).difference(held_out)

    def characters(self, files: Files) -> set[str]:
        characters = self.scanner.characters(files.documents)
        for file in files.tokens:
            if isinstance(file, RawFile) or (meta := IndexedDataset(file).meta) is None:
                raise InputError(
                    f"data.tokenizer=char takes its vocabulary from text, but {data_path(file)} "
                    "holds ids alone; name the tokenizer that made them, or set model.vocab_size"
                )
            characters.update(meta.characters)
        return characters


def _listed(found: Found) -> str:
    first, *others = found.documents or map(data_path, found.tokens)
    return f"{first} and {len(others):,} more" if others else str(first)
