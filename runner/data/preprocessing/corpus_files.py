"""Which files a run trains on, and which are held out by their names or by `data.valid`.

The built-in text: Python's help topics, and some of its standard library's source.

Passes over document files before they are tokenized. The cache remembers each result.
"""

import functools
import hashlib
import itertools
import json
import logging
import sysconfig
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset, Skipped
from runner.data.preprocessing.cache import TokenCache, digest, stamp
from runner.data.preprocessing.decoding import opened
from runner.data.preprocessing.documents import TextChunk, bad_record, read_chunks
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.formats import ReadOptions, detect_format, named_format
from runner.data.preprocessing.input_files import (
    SPLITS,
    TEST,
    TRAIN,
    VALID,
    Found,
    find,
    splits_by_name,
)
from runner.data.preprocessing.records import read_records
from runner.data.token_files import RawFile, TokenFile, data_path
from runner.errors import InputError
from runner.files import write_atomically
from runner.progress import Advance

log = logging.getLogger(__name__)


class Input(NamedTuple):
    """A file of documents."""

    path: Path
    stamp: list[int]  # at the time of the digests
    digest: str  # of its bytes
    start_digest: str | None  # of its first chunk of text; None if it has no text
    format: str
    resembles: str | None  # see `formats.Detected`
    fault: str = ""  # of a text file that `data.bad_records=skip` leaves out

    @property
    def size(self) -> int:
        return self.stamp[0]


@dataclass(frozen=True)
class Scanner:
    cache: TokenCache
    options: ReadOptions

    def inputs(self, name: str, files: list[Path]) -> list[Input]:
        """Identify `files`, and warn of those that are read as prose but look structured."""
        stamps = {file: stamp(file) for file in files}
        facts = self.cache.recall(["input", self.options], stamps, self._identify)
        inputs = [Input(file, stamps[file], *facts[file]) for file in files]
        if structured := [file for file in inputs if file.resembles]:
            log.warning(
                "%s: %d file(s) are read as plain text, although %s looks like %s. Set "
                "data.format to their format, or to text if that is meant",
                name,
                len(structured),
                structured[0].path,
                structured[0].resembles,
            )
        return inputs

    def characters(self, inputs: Sequence[Input]) -> set[str]:
        """For `data.tokenizer=char`, which never has a chat template."""
        files = {file.path: file for file in inputs}

        def collect(path: Path, advance: Advance) -> str:
            seen: set[str] = set()
            for chunk in self._chunks(path, files[path].format, has_template=False):
                seen.update(chunk.text)
            advance(files[path].size)
            return "".join(sorted(seen))

        stamps = {file.path: file.stamp for file in inputs}
        return set().union(
            *self.cache.recall(["characters", self.options], stamps, collect).values()
        )

    def copies(self, inputs: Sequence[Input], originals: Sequence[Input]) -> set[Path]:
        """Those of `inputs` with the documents of one of `originals`, in any format or encoding.

        Only files that begin alike are read to their ends.
        """
        starts = {file.start_digest for file in inputs} & {file.start_digest for file in originals}
        starts.discard(None)
        alike = {file.path: file for file in (*inputs, *originals) if file.start_digest in starts}

        def hash_text(path: Path, advance: Advance) -> str | None:
            digest = _digest(self._chunks(path, alike[path].format))
            advance(alike[path].size)
            return digest

        stamps = {path: file.stamp for path, file in alike.items()}
        digests = self.cache.recall(["text", self.options], stamps, hash_text)
        known = {digests[file.path] for file in originals if file.path in alike}
        return {file.path for file in inputs if digests.get(file.path) in known}

    def fields_read(self, inputs: Sequence[Input], limit: int | None) -> set[str]:
        """Which of the fields that the user named are read, in `limit` records of each file."""
        fields = self.options.fields
        files = {file.path: file for file in inputs if file.format != "text"}
        named = set(fields.changed.values())

        def collect(path: Path, advance: Advance) -> list[str]:
            found: set[str] = set()
            with opened(path) as file:
                records = read_records(file, path, files[path].format, fields)
                for _, record in itertools.islice(records, limit):
                    if isinstance(record, dict):
                        found |= named & record.keys() & {*fields.chosen(record)}
                    if found == named:
                        break
            advance(files[path].size)
            return sorted(found)

        stamps = {path: file.stamp for path, file in files.items()}
        topic = ["fields", self.options, limit]
        return set().union(*self.cache.recall(topic, stamps, collect).values())

    def _identify(self, path: Path, advance: Advance) -> list[str | None]:
        """Reads the first record first, since most faults show there."""
        try:
            detected = detect_format(path, self.options)
        except InputError as error:
            if (self.options.document_format or named_format(path)) != "text":
                raise
            return ["", None, "text", None, bad_record(str(error), self.options).fault]
        if detected.format == "text" and self.options.skips_bad_records:
            with opened(path) as file:
                for chunk in read_chunks(file, path, "text", self.options):
                    if chunk.fault:
                        return ["", None, "text", None, chunk.fault]
        start = _digest(itertools.islice(self._chunks(path, detected.format), 1))
        content = hashlib.sha256()
        with opened(path) as file:
            while block := file.read1(1 << 20):
                content.update(block)
                advance(len(block))
        return [content.hexdigest(), start, *detected]

    def _chunks(self, path: Path, format: str, has_template: bool = True) -> Iterator[TextChunk]:
        with opened(path) as file:
            chunks = read_chunks(file, path, format, self.options, has_template)
            yield from (chunk for chunk in chunks if not chunk.fault)


def _digest(chunks: Iterator[TextChunk]) -> str | None:
    digest, is_empty = hashlib.sha256(), True
    for chunk in chunks:
        digest.update(chunk.text.encode() + b"\xff")  # UTF-8 never has this byte
        is_empty = False
    return None if is_empty else digest.hexdigest()[:32]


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
