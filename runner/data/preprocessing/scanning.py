"""Passes over document files before they are tokenized. The cache remembers each result."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.data.preprocessing.cache import TokenCache, stamp
from runner.data.preprocessing.decoding import opened
from runner.data.preprocessing.documents import TextChunk, bad_record, read_chunks
from runner.data.preprocessing.formats import ReadOptions, detect_format, named_format
from runner.data.preprocessing.records import read_records
from runner.errors import InputError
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
