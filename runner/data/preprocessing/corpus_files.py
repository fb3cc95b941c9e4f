"""Which files a run trains on, and which `data.valid` holds out."""

import functools
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset
from runner.data.preprocessing.builtin import builtin_file
from runner.data.preprocessing.cache import Cache
from runner.data.preprocessing.formats import ReadOptions
from runner.data.preprocessing.input_files import find
from runner.data.preprocessing.scanning import Input, Scanner
from runner.data.raw_tokens import RawFile, TokenFile, data_path
from runner.errors import InputError

log = logging.getLogger(__name__)

HELD_OUT_NAME = re.compile(r"(^|[-_.])(val|valid|validation|dev|test)[-_.]", re.IGNORECASE)


class Files(NamedTuple):
    """The files behind one path of the config. One of the two lists is empty."""

    name: str
    documents: list[Input]
    tokens: list[TokenFile]


class CorpusFiles:
    def __init__(self, data: DataConfig, cache: Cache) -> None:
        self.data, self.cache, self.options = data, cache, ReadOptions.of(data)
        self.scanner = Scanner(cache, self.options)

    @functools.cached_property
    def held_out(self) -> dict[str, Files]:
        return {name: self._find(f"data.valid.{name}", p) for name, p in self.data.valid.items()}

    @functools.cached_property
    def training(self) -> list[Files]:
        """The files of `data.path`, less the documents that `data.valid` holds out."""
        if not self.data.paths:
            name, file = "the built-in text", builtin_file(self.cache, self.options.fields)
            scanner = Scanner(self.cache, self.options._replace(format="auto"))
            return [Files(name, scanner.inputs(name, [file]), [])]
        held_out = [file for files in self.held_out.values() for file in files.documents]
        training = []
        for files in (self._find("data.path", path) for path in self.data.paths):
            copies = self.scanner.copies(files.documents, held_out)
            kept = self.hold_out(files.name, {f.path: f.path in copies for f in files.documents})
            training.append(
                files._replace(documents=[f for f in files.documents if f.path in kept])
            )
        return training

    def _find(self, key: str, path: str) -> Files:
        name, found = f"{key}={path}", find(key, path, self.options)
        return Files(name, self.scanner.inputs(name, found.documents), found.tokens)

    def hold_out(self, name: str, is_held_out: dict[Path, bool]) -> set[Path]:
        """Returns the files to train on, and says which are left out."""
        held_out = [path for path, is_held in is_held_out.items() if is_held]
        if not held_out or not self.data.split[0]:
            return set(is_held_out)
        what = f"{len(held_out)} file(s) that data.valid holds out, such as {held_out[0]}"
        if self.options.version == 1:
            log.warning("%s: data.preprocessing_version=1 trains on %s", name, what)
            return set(is_held_out)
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


def warn_of_held_out_names(files: Files, kept: Iterable[TokenFile] = ()) -> None:
    """Published corpora often keep their validation and test files beside the training files.

    Of token files, only those in `kept` are trained on.
    """
    paths = [*map(data_path, kept)] if files.tokens else [file.path for file in files.documents]
    suspects = [
        path
        for path in paths
        if HELD_OUT_NAME.search(path.name) or HELD_OUT_NAME.fullmatch(f"{path.parent.name}.")
    ]
    if 0 < len(suspects) < len(paths):
        log.warning(
            "%s trains on %s too, despite its name; data.valid.NAME=PATH holds a file out",
            files.name,
            suspects[0],
        )
