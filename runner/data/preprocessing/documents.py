"""The documents of a text, JSON Lines or Parquet file, in pieces of a bounded size."""

import contextlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.data import DataConfig
from runner.data.preprocessing.decoding import read_text
from runner.errors import InputError

MAX_RECORD = 64 << 20  # characters
CHUNK_CHARACTERS = 1 << 14  # characters; a tokenizer needs about a hundred times that in bytes
CONTEXT = 32

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
# Where tokens don't span, surest first: a word's end before white space, then before punctuation.
SAFE_CUTS = tuple(
    re.compile(f".*(?:{end})", re.DOTALL) for end in (r"\w(?=\s)|\S(?= )", r"\S(?=\s)", r"\w(?=\W)")
)


class Fields(NamedTuple):
    """The names under which records hold their text."""

    text: str = "text"
    prompt: str = "prompt"
    completion: str = "completion"

    @classmethod
    def of(cls, data: DataConfig) -> "Fields":
        return cls(data.text_field, data.prompt_field, data.completion_field)

    def chosen(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those to read from a record with `names`: a prompt and a completion, or a text."""
        pair = self.prompt, self.completion
        return pair if self.text == "text" and set(pair) <= set(names) else (self.text,)


class TextChunk(NamedTuple):
    text: str
    context: str = ""  # the end of the document's text before it
    is_prompt: bool = False
    is_last: bool = True


def format_of(path: Path) -> str | None:
    """What a file's name says of its content."""
    name = Path(path.name.lower())
    return FORMATS.get((name.with_suffix("") if name.suffix in COMPRESSED else name).suffix)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror or error}") from error


def read_chunks(file: io.BufferedReader, path: Path, fields: Fields) -> Iterator[TextChunk]:
    """A text file is one document, and so is each record. Empty ones are left out."""
    named, head = format_of(path), file.peek()
    if named == "parquet" or head.startswith(b"PAR1\x15"):
        records = _parquet_records(file, path, fields)
    elif named == "jsonl" or (named is None and head.startswith(b'{"')):
        records = _json_records(file, path)
    else:
        yield from _cut(_trimmed(block for _, block in read_text(file, path, CHUNK_CHARACTERS)))
        return
    for place, record in records:
        *prompt, text = (
            _text(record, name, f"{path}, {place}", fields) for name in fields.chosen(record)
        )
        if before := "".join(prompt):
            for chunk in _cut([before]):
                yield chunk._replace(is_prompt=True, is_last=False)
        if before or text:
            yield from _cut([text], before[-CONTEXT:])


def _cut(blocks: Iterable[str], context: str = "") -> Iterator[TextChunk]:
    """One document's text in pieces, which don't depend on how it came in `blocks`."""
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
    """Without blank lines at either end, and with one final newline."""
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


def _json_records(file: io.BufferedReader, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    decode = json.JSONDecoder(strict=False).decode
    for number, line in read_text(file, path, MAX_RECORD + 1, by_line=True):
        if len(line) > MAX_RECORD and not line.endswith("\n"):
            raise _too_long(f"{path}, line {number}")
        if not (line := line.lstrip("\ufeff").strip()):  # joined files each bring their mark
            continue
        try:
            record, reason = decode(line), "it is not a JSON object"
        except (ValueError, RecursionError) as error:
            record, reason = None, f"bad JSON ({re.sub('line 1 | [(]char.*', '', str(error))})"
        if not isinstance(record, dict):
            fix = 'Each line must be one whole object, such as {"text": "..."}'
            if line.startswith("[") or line == "{":
                fix += f"; `jq -c '{'.' if line == '{' else '.[]'}'` writes this file that way"
            raise InputError(f"{path}, line {number}: {reason}. {fix}")
        yield f"line {number}", record


def _parquet_records(
    file: io.BufferedReader, path: Path, fields: Fields
) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise InputError(
            f"reading {path} needs pyarrow: pip install 'lockstep-runner[parquet]'"
        ) from error
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = fields.chosen(names := table.schema_arrow.names)
        if columns[0] not in names:
            raise _missing(str(path), names, fields)
        batches = table.iter_batches(256, columns=list(columns), use_threads=False)
        for number, record in enumerate((row for b in batches for row in b.to_pylist()), 1):
            yield f"row {number}", record
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}); copy it again") from error


def _text(record: dict[str, Any], name: str, place: str, fields: Fields) -> str:
    if name not in record:
        raise _missing(place, record, fields)
    if not isinstance(text := record[name], str):
        shown = json.dumps(text, default=repr)[:40]
        raise InputError(f'{place}: "{name}" is {shown}, not a string; mend or remove this record')
    if len(text) > MAX_RECORD:
        raise _too_long(place)
    if text.isascii():
        return text
    # Crawlers cut emoji in half, and JSON can spell such a half. It becomes U+FFFD.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _missing(place: str, names: Iterable[str], fields: Fields) -> InputError:
    found = ", ".join(json.dumps(name[:40]) for name in list(names)[:12]) or "none"
    return InputError(
        f'{place}: there is no field "{fields.text}" (its fields: {found}). Set data.text_field, '
        "or data.prompt_field and data.completion_field, or mend the record"
    )


def _too_long(place: str) -> InputError:
    return InputError(
        f"{place}: a record may have {MAX_RECORD:,} characters at most; "
        "split this one, or give it as a text file, which may have any size"
    )
