"""Which files a run trains on, and which are held out by their names or by `data.valid`.

Telling that takes passes over the documents before they are tokenized. The cache notes each result.
"""

import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.data import DataConfig
from runner.data.indexed import IndexedDataset, Skipped
from runner.data.preprocessing.builtin import builtin_file
from runner.data.preprocessing.cache import TokenCache, stamp
from runner.data.preprocessing.decoding import opened
from runner.data.preprocessing.documents import TextChunk, bad_record, read_chunks
from runner.data.preprocessing.formats import ReadOptions, detect_format, named_format, read_records
from runner.data.preprocessing.input_files import (
    SPLITS,
    TEST,
    TRAIN,
    VALID,
    Found,
    find,
    splits_by_name,
)
from runner.data.token_files import RawFile, TokenFile, data_path
from runner.errors import InputError
from runner.progress import Advance

log = logging.getLogger(__name__)

FIRST_FEW = 100  # files of a path, and records of a file


class DocumentFile(NamedTuple):
    """What a first pass over a file of documents found."""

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


class Files(NamedTuple):
    """The files behind one path of the config. One of the two lists is empty."""

    name: str
    documents: list[DocumentFile]
    tokens: list[TokenFile]
    splits: "Mapping[str, Files]" = {}  # the path's own validation and test files
    skipped: Skipped = Skipped()  # text files, each of which is a bad record

    @property
    def with_splits(self) -> "list[Files]":
        return [self, *self.splits.values()]


class CorpusFiles:
    def __init__(self, data: DataConfig, *, fills_cache: bool = True) -> None:
        self.data, self.options = data, ReadOptions.of(data)
        self.cache = TokenCache.of(data, fills=fills_cache)

    @functools.cached_property
    def held_out(self) -> dict[str, Files]:
        """The files of `data.valid`. A folder with several splits gives its validation files."""
        held_out = {}
        for name, path in self.data.valid.items():
            splits, _ = self._find(key := f"data.valid.{name}", path)
            split = next(split for split in (VALID, TEST, TRAIN) if split in splits)
            held_out[name] = self._identified(f"{key}={path}", splits[split])
            if split != TRAIN:
                log.info("%s=%s takes %s", key, path, _listed(splits[split].paths))
        return held_out

    @functools.cached_property
    def training(self) -> list[Files]:
        """The files of `data.path`, less the documents that `data.valid` holds out."""
        if not self.data.paths:
            builtin = Found([builtin_file(self.cache, self.options)], [])
            return [self._identified("the built-in text", builtin, "auto")]
        held_out = [file for files in self.held_out.values() for file in files.documents]
        training = []
        for files in map(self._with_splits, self.data.paths):
            left_out = self.leave_out(files.name, self._copies(files.documents, held_out))
            kept = [file for file in files.documents if file.path not in left_out]
            training.append(files._replace(documents=kept))
        return training

    def leave_out(self, name: str, held_out: list[Path]) -> set[Path]:
        """Log and return the `held_out` files, unless `data.split` trains on nothing anyway."""
        if not held_out or not self.data.split[0]:
            return set()
        what = f"{len(held_out)} file(s) that data.valid holds out, such as {held_out[0]}"
        log.info("%s: training leaves out %s", name, what)
        return set(held_out)

    def characters(self, files: Files) -> set[str]:
        """For `data.tokenizer=char`, which never has a chat template."""

        def collect(file: DocumentFile) -> str:
            seen: set[str] = set()
            for chunk in _good_chunks(file.path, file.format, self.options, has_template=False):
                is_record = chunk.whole_record_at and self.options.holds != "documents"
                seen.update(_values_in(json.loads(chunk.text)) if is_record else chunk.text)
            return "".join(sorted(seen))

        characters = set[str]().union(*self._scan("characters", files.documents, collect).values())
        for file in files.tokens:
            if isinstance(file, RawFile) or (meta := IndexedDataset(file).meta) is None:
                raise InputError(
                    f"data.tokenizer=char takes its vocabulary from text, but {data_path(file)} "
                    "holds ids alone; name the tokenizer that made them, or set model.vocab_size"
                )
            characters.update(meta.characters)
        return characters

    def check_fields_are_read(self, unread: dict[str, str]) -> None:
        """`unread` has the names of the fields by their config keys."""
        paths = [part for files in self.training for part in files.with_splits]
        paths += self.held_out.values()
        if any(files.tokens for files in paths):  # which may have been prepared with these keys
            return
        for limit in (FIRST_FEW, None):  # the first pass nearly always finds them
            inputs = [file for files in paths for file in files.documents[:limit]]
            read = self._fields_read(inputs, limit)
            if not (unread := {key: name for key, name in unread.items() if name not in read}):
                return
        raise InputError(
            f"no record of {paths[0].name} is read from "
            f"{' and '.join(f'{key}={name}' for key, name in unread.items())}; check the spelling. "
            "A prompt and a completion are read as a pair, and only with data.text_field=text"
        )

    def _with_splits(self, path: str) -> Files:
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
                *(name, _listed(found[split].paths), f", for {split}/loss" if share else ""),
            )
            if share:
                splits[split] = self._identified(f"the {split} split of {name}", found[split])
        return self._identified(name, found[TRAIN])._replace(splits=splits)

    def _check_are_held_out(self, name: str, ambiguous: list[Path]) -> None:
        named = {
            path.resolve()
            for files in self.held_out.values()
            for path in (*(file.path for file in files.documents), *map(data_path, files.tokens))
        }
        if unsettled := [file for file in ambiguous if file.resolve() not in named]:
            raise InputError(
                f"{name} has {_listed(unsettled)}, named like held-out data, but no "
                "training split of the same naming beside it. Hold it out with data.valid.NAME="
                "its file, folder or glob, or train on every file with data.split_by_name=false"
            )

    def _find(self, key: str, path: str) -> tuple[dict[str, Found], list[Path]]:
        """The path's files by their splits, and those for training whose names are ambiguous."""
        found = find(key, path, self.options, held_out_too=self.data.split_by_name)
        named, ambiguous = splits_by_name(found.paths if self.data.split_by_name else [])
        splits = {split: Found([], []) for split in (TRAIN, *named.values())}
        for document in found.documents:
            splits[named.get(document, TRAIN)].documents.append(document)
        for file in found.tokens:
            splits[named.get(data_path(file), TRAIN)].tokens.append(file)
        return splits, ambiguous

    def _identified(self, name: str, found: Found, format: str | None = None) -> Files:
        """Warns of files that are read as prose but look structured."""
        options = self.options._replace(format=format or self.options.format)
        stamps = {path: stamp(path) for path in found.documents}
        facts = self.cache.recall(["input", options], stamps, functools.partial(_identify, options))
        files = [DocumentFile(path, stamps[path], *facts[path]) for path in found.documents]
        if structured := [file for file in files if file.resembles]:
            log.warning(
                "%s: %d file(s) are read as plain text, although %s looks like %s. Set "
                "data.format to their format, or to text if that is meant",
                name,
                len(structured),
                structured[0].path,
                structured[0].resembles,
            )
        skipped = Skipped.of([file.fault for file in files if file.fault])
        if files and skipped.count == len(files):
            raise InputError(f"{name} holds no text, and {skipped}")
        return Files(name, [f for f in files if not f.fault], found.tokens, skipped=skipped)

    def _copies(self, files: list[DocumentFile], originals: list[DocumentFile]) -> list[Path]:
        """Those of `files` with the documents of one of `originals`, in any format or encoding.

        Only files that begin alike are read to their ends.
        """
        starts = {file.start_digest for file in files} & {file.start_digest for file in originals}
        alike = [f for f in (*files, *originals) if f.start_digest and f.start_digest in starts]
        digests = self._scan(
            "text", alike, lambda file: _digest(_good_chunks(file.path, file.format, self.options))
        )
        known = {digests[file.path] for file in originals if file.path in digests}
        return [file.path for file in files if digests.get(file.path) in known]

    def _fields_read(self, files: list[DocumentFile], limit: int | None) -> set[str]:
        """Which of the fields that the user named are read, in `limit` records of each file."""
        fields = self.options.fields
        named = set(fields.changed.values())

        def collect(file: DocumentFile) -> list[str]:
            found: set[str] = set()
            with opened(file.path) as stream:
                records = read_records(stream, file.path, file.format, fields)
                for _, record in itertools.islice(records, limit):
                    if isinstance(record, dict):
                        found |= named & record.keys() & {*fields.kind_of(record).names}
                    if found == named:
                        break
            return sorted(found)

        structured = [file for file in files if file.format != "text"]
        return set().union(*self._scan(["fields", limit], structured, collect).values())

    def _scan(
        self, topic: object, files: Iterable[DocumentFile], read: Callable[[DocumentFile], Any]
    ) -> dict[Path, Any]:
        """`read` of each file, or what the cache has noted of it under `topic`."""
        by_path = {file.path: file for file in files}

        def compute(path: Path, advance: Advance) -> Any:
            answer = read(by_path[path])
            advance(by_path[path].size)
            return answer

        stamps = {path: file.stamp for path, file in by_path.items()}
        return self.cache.recall([topic, self.options], stamps, compute)


def _identify(options: ReadOptions, path: Path, advance: Advance) -> list[str | None]:
    """The fields of a `DocumentFile` from `digest` on. Most faults show in its first record."""
    try:
        detected = detect_format(path, options)
    except InputError as error:
        if (options.document_format or named_format(path)) != "text":
            raise
        return ["", None, "text", None, bad_record(str(error), options).fault]
    if detected.format == "text" and options.skips_bad_records:
        with opened(path) as file:
            for chunk in read_chunks(file, path, "text", options):
                if chunk.fault:
                    return ["", None, "text", None, chunk.fault]
    start = _digest(itertools.islice(_good_chunks(path, detected.format, options), 1))
    content = hashlib.sha256()
    with opened(path) as file:
        while block := file.read1(1 << 20):
            content.update(block)
            advance(len(block))
    return [content.hexdigest(), start, *detected]


def _good_chunks(
    path: Path, format: str, options: ReadOptions, has_template: bool = True
) -> Iterator[TextChunk]:
    with opened(path) as file:
        chunks = read_chunks(file, path, format, options, has_template)
        yield from (chunk for chunk in chunks if not chunk.fault)


def _digest(chunks: Iterator[TextChunk]) -> str | None:
    digest, is_empty = hashlib.sha256(), True
    for chunk in chunks:
        digest.update(chunk.text.encode() + b"\xff")  # UTF-8 never has this byte
        is_empty = False
    return None if is_empty else digest.hexdigest()[:32]


def _values_in(value: object) -> str:
    """The text of all values in a record, at any depth."""
    if isinstance(value, dict | list):
        return "".join(map(_values_in, value.values() if isinstance(value, dict) else value))
    return "" if value is None else str(value)


def _listed(paths: Sequence[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else str(paths[0])
