"""The documents of a file, in chunks of a bounded size."""

import io
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.data.preprocessing import records
from runner.data.preprocessing.decoding import TextFile
from runner.data.preprocessing.formats import ReadOptions
from runner.errors import InputError

log = logging.getLogger(__name__)

CHUNK_CHARACTERS = 1 << 14  # a tokenizer needs about a hundred times as many bytes of memory
CONTEXT = 32  # characters
SURROGATE = re.compile("[\ud800-\udfff]")
# Places that no token spans, surest first: a word's end before white space, or before punctuation.
SAFE_CUTS = tuple(
    re.compile(f".*(?:{end})", re.DOTALL) for end in (r"\w(?=\s)|\S(?= )", r"\S(?=\s)", r"\w(?=\W)")
)


class TextChunk(NamedTuple):
    text: str
    context: str = ""  # the end of the document's text before it; empty for its first chunk
    prompt_length: int = 0  # how many of its first characters belong to a prompt
    is_last: bool = True


def read_chunks(
    file: io.BufferedReader, path: Path, format: str, options: ReadOptions
) -> Iterator[TextChunk]:
    """A text file is one document, and so is each record. Empty ones are left out."""
    if format == "text":
        yield from _cut(_trimmed(_blocks(TextFile(file, path), options)))
        return
    fields, blanks = options.fields, (None,) if options.version == 1 else (None, "")
    expects_pairs = fields[1:] != records.Fields()[1:]
    for place, record in records.read_records(file, path, format, fields):
        *prompts, text = (
            _text(record, name, f"{path}, {place}", fields)
            for name in fields.chosen(record, blanks)
        )
        if expects_pairs and not prompts:
            expects_pairs = False  # one warning for each file
            log.warning(
                f'{path}, {place}: the field "{fields.text}" is read, with no prompt left out of '
                f"the loss, in place of data.prompt_field={fields.prompt} and "
                f"data.completion_field={fields.completion}"
            )
        prompt = "".join(prompts)
        if prompt and options.version == 1:  # it tokenized a prompt and its completion separately
            for chunk in _cut([prompt]):
                yield chunk._replace(prompt_length=len(chunk.text), is_last=False)
            yield from _cut([text], prompt[-CONTEXT:])
        elif prompt or text:
            left = len(prompt)
            for chunk in _cut([prompt + text]):
                yield chunk._replace(prompt_length=min(left, len(chunk.text))) if left else chunk
                left = max(left - len(chunk.text), 0)


def _blocks(text: TextFile, options: ReadOptions) -> Iterator[str]:
    parts, line = text.lines(256), 1
    while block := "".join(itertools.islice(parts, 64)):
        if "\0" in block and options.version > 1:
            line += block.count("\n", 0, block.index("\0"))
            raise InputError(
                f"{text.path}, line {line}: there are NUL characters, so the file is binary or "
                "damaged; copy it again, or remove them"
            )
        line += block.count("\n")
        yield block


def _cut(blocks: Iterable[str], context: str = "") -> Iterator[TextChunk]:
    """One document's text in chunks, which don't depend on where `blocks` are divided."""
    rest = None
    for block in blocks:
        text, start = (rest or "") + block, 0
        while len(text) - start > CHUNK_CHARACTERS:
            cuts = (
                cut.match(text, start + CHUNK_CHARACTERS // 2, start + CHUNK_CHARACTERS)
                for cut in SAFE_CUTS
            )
            stop = next((cut.end() for cut in cuts if cut), start + CHUNK_CHARACTERS)
            yield TextChunk(text[start:stop], context, is_last=False)
            context, start = text[stop - CONTEXT : stop], stop
        rest = text[start:]
    if rest is not None:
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


def _text(record: dict[str, Any], name: str, place: str, fields: records.Fields) -> str:
    if name not in record:
        raise fields.missing(place, record)
    if not isinstance(text := record[name], str):
        shown = json.dumps(text, default=str)[:40]
        raise InputError(f'{place}: "{name}" is {shown}, not a string; fix or remove this record')
    if len(text) > records.MAX_RECORD:
        raise records.too_long(place)
    # Crawlers cut emoji in half, and JSON can spell such a half, but no tokenizer takes it.
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)
