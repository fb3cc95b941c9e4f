"""The documents of a file, in chunks of a bounded size."""

import io
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.data.preprocessing import formats
from runner.data.preprocessing.decoding import SURROGATE, TextFile
from runner.data.preprocessing.fields import Fields, RecordKind, conversation_of
from runner.data.preprocessing.formats import ReadOptions
from runner.errors import InputError

log = logging.getLogger(__name__)

CHUNK_CHARACTERS = 1 << 14  # a tokenizer needs about a hundred times as many bytes of memory
CONTEXT = 32  # characters
# Places that no token spans, surest first: a word's end before white space, or before punctuation.
SAFE_CUTS = tuple(
    re.compile(f".*(?:{end})", re.DOTALL) for end in (r"\w(?=\s)|\S(?= )", r"\S(?=\s)", r"\w(?=\W)")
)


class TextChunk(NamedTuple):
    text: str
    context: str = ""  # the end of the document's text before it; empty for its first chunk
    prompt_length: int = 0  # how many of its first characters belong to a prompt
    is_last: bool = True
    whole_record_at: str = ""  # the file and line, if `text` is JSON for a `RecordEncoder`
    fault: str = ""  # of a bad record that is skipped: its place, and what is wrong with it


def read_chunks(
    file: io.BufferedReader,
    path: Path,
    format: str,
    options: ReadOptions,
    has_template: bool = True,
) -> Iterator[TextChunk]:
    """A text file is one document, and so is each record. Empty ones are left out."""
    if format == "text":
        if options.holds != "documents":
            raise InputError(
                f"{path} is plain text, but this objective reads records of {options.holds}. "
                "Give JSON Lines, JSON, CSV, TSV, Parquet or Arrow, with that extension"
            )
        try:
            yield from _cut(_trimmed(_blocks(TextFile(file, path))))
        except InputError as error:  # found before tokenizing, so no part of the file is kept
            yield bad_record(str(error), options)
        return
    fields = options.fields
    for number, (line, record) in enumerate(formats.read_records(file, path, format, fields)):
        place = f"{path}, {line}"
        if isinstance(record, formats.Unreadable):
            yield bad_record(f"{place}: {record.reason}", options)
            continue
        kind = fields.kind_of(record, has_template)
        if number == 0 and kind != fields.kind_of(record):
            log.warning(
                '%s: "%s" is read in place of the conversation, as the tokenizer has no chat '
                "template; data.chat_template names one",
                place,
                kind.names[-1],
            )
        try:
            yield from _record_chunks(record, kind, place, fields)
        except InputError as error:
            yield bad_record(str(error), options)


def bad_record(fault: str, options: ReadOptions) -> TextChunk:
    """Refuse a record, or under `data.bad_records=skip` return the chunk that stands for it."""
    if not options.skips_bad_records:
        raise InputError(f"{fault}. data.bad_records=skip leaves out such records, and counts them")
    return TextChunk("", fault=SURROGATE.sub("\ufffd", fault))


def _record_chunks(
    record: dict[str, Any], kind: RecordKind, place: str, fields: Fields
) -> Iterator[TextChunk]:
    """A bad record raises before its first chunk."""
    try:
        whole = record if kind.holds == "whole" else conversation_of(record, kind)
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    if whole is not None:
        text = json.dumps(whole, ensure_ascii=False, default=str)
        yield TextChunk(_encodable(text, place), whole_record_at=place)
        return
    if kind.names == ["text"]:  # with another `data.text_field`, no pair is read
        _check_no_half_pair(record, place, fields)
    *prompt, text = (_text(record, name, place, fields) for name in kind.names)
    left = len(prompt[0]) if prompt else 0
    for chunk in _cut(["".join([*prompt, text])]):
        yield chunk._replace(prompt_length=min(left, len(chunk.text))) if left else chunk
        left = max(left - len(chunk.text), 0)


def _check_no_half_pair(record: dict[str, Any], place: str, fields: Fields) -> None:
    """A record with one of the two fields that the user named isn't meant as plain text."""
    pair = {"data.prompt_field": fields.prompt, "data.completion_field": fields.completion}
    lacking = [key for key, name in pair.items() if name not in record]
    if len(lacking) == 1 and not pair.keys().isdisjoint(fields.changed):
        raise InputError(
            f"{place}: there is no field for {lacking[0]}={pair[lacking[0]]} (its fields: "
            f"{', '.join(map(json.dumps, list(record)[:12]))}); fix the key or the record"
        )


def _blocks(text: TextFile) -> Iterator[str]:
    parts, line = text.lines(256), 1
    while block := "".join(itertools.islice(parts, 64)):
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            raise InputError(
                f"{text.path}, line {line}: there are NUL characters, so the file is binary or "
                "damaged; copy it again, or remove them"
            )
        line += block.count("\n")
        yield block


def _cut(blocks: Iterable[str]) -> Iterator[TextChunk]:
    """One document's text in chunks, which don't depend on where `blocks` are divided."""
    rest = context = ""
    for block in blocks:
        text, start = rest + block, 0
        while len(text) - start > CHUNK_CHARACTERS:
            cuts = (
                cut.match(text, start + CHUNK_CHARACTERS // 2, start + CHUNK_CHARACTERS)
                for cut in SAFE_CUTS
            )
            stop = next((cut.end() for cut in cuts if cut), start + CHUNK_CHARACTERS)
            yield TextChunk(text[start:stop], context, is_last=False)
            context, start = text[stop - CONTEXT : stop], stop
        rest = text[start:]
    if rest:
        yield TextChunk(rest, context)


def _trimmed(blocks: Iterable[str]) -> Iterator[str]:
    """The text without blank lines at either end, and with one final newline."""
    started, blank = False, ""
    for block in blocks:
        text = blank + block if started else re.sub(r"\A[ \t\n]*\n", "", blank + block)
        stop = max(len(text.rstrip(" \t\n")), len(text) - CHUNK_CHARACTERS)
        if stop:
            started = True
            yield text[:stop]
        blank = text[stop:]
    if started:
        yield blank.partition("\n")[0] + "\n"


def _text(record: dict[str, Any], name: str, place: str, fields: Fields) -> str:
    if name not in record:
        raise fields.missing(place, record)
    if not isinstance(text := record[name], str):
        shown = json.dumps(text, default=str)[:40]
        raise InputError(f'{place}: "{name}" is {shown}, not a string; fix or remove this record')
    return _encodable(text, place)


def _encodable(text: str, place: str) -> str:
    if len(text) > formats.MAX_RECORD:
        raise InputError(f"{place}: {formats.too_long()}")
    # Crawlers cut emoji in half, and JSON can spell such a half, but no tokenizer takes it.
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)
