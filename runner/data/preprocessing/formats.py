"""A file's format, and the records of JSON, CSV, Parquet and Arrow files, read one at a time.

The format is `data.format`, or else goes by the file's name, or else by how it begins.
"""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from runner.config.data import TOKEN_TYPES, DataConfig, Holds
from runner.data.preprocessing.decoding import NOT_UNICODE, SURROGATE, TextFile, opened
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.preference_records import PreferenceFields
from runner.data.preprocessing.prompt_records import PromptFields
from runner.errors import InputError

SUFFIXES = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv"},
}
FIELDS = {"documents": Fields, "preferences": PreferenceFields, "prompts": PromptFields}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")

JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
JSON_STRINGS = re.compile(r'\s*\[\s*"([^"\\\n]|\\.)*"\s*[,\]]')
MARKUP = re.compile(r"\s*(<\?xml|<!doctype|<html|\{\\rtf)", re.IGNORECASE)
# Tabs, and punctuation that prose would follow with a space.
SEPARATORS = tuple(map(re.compile, (r"(?<=\S)\t", r",(?=\S)", r";(?=\S)", r"\|(?=\S)")))
CONTROL = re.compile(r"[\x01-\x07\x0b\x0e-\x1a\x1c-\x1f]")  # logs and man pages have the others

MAX_RECORD = 64 << 20  # characters
JSON_BLOCK = 1 << 18  # characters
ROWS_AT_A_TIME = 256
MAX_LINES_ABOVE_HEADER = 20
DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # in a table of one column, a comma is text


class ReadOptions(NamedTuple):
    """The `data.*` keys that decide which documents a file holds."""

    fields: Fields = Fields()
    format: str = "auto"
    skips_bad_records: bool = False
    holds: Holds = "documents"

    @classmethod
    def of(cls, data: DataConfig) -> "ReadOptions":
        fields = FIELDS[data.holds](
            data.text_field, data.prompt_field, data.completion_field, data.messages_field
        )
        return cls(fields, data.format, data.bad_records == "skip", data.holds)

    @property
    def document_format(self) -> str | None:
        """`format`, if it names a format of documents."""
        return None if self.format in ("auto", *TOKEN_TYPES) else self.format


class Detected(NamedTuple):
    format: str
    resembles: str | None = None  # for a file that is read as text, but doesn't look like prose


class Unreadable(NamedTuple):
    """Stands for one bad record, after which the file can be read on. Other faults are raised."""

    reason: str


# Each with its place in the file, as in "line 3".
FileRecords = Iterator[tuple[str, dict[str, Any] | Unreadable]]


def uncompressed_name(path: Path) -> Path:
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name)


def named_format(path: Path) -> str | None:
    """The format that a file's extension stands for."""
    return SUFFIXES.get(uncompressed_name(path).suffix.lower())


def detect_format(path: Path, options: ReadOptions) -> Detected:
    with opened(path) as file:
        is_parquet, text = file.peek().startswith(b"PAR1\x15"), TextFile(file, path)
    if text.head.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer; `git lfs pull` replaces it with the data")
    chosen = options.document_format
    if chosen is None and is_parquet:
        return Detected("parquet")
    format = chosen or named_format(path) or _format_of_content(text, options)
    if format not in ("parquet", "arrow"):
        check_is_text(text)
    if format == "text" and chosen is None:
        return Detected(format, structure_of(text.head, options.fields))
    return Detected(format)


def check_is_text(text: TextFile) -> None:
    """Refuse a file whose start is binary."""
    has_controls = len(CONTROL.findall(text.head)) > max(2, len(text.head) // 20)
    if "\0" in text.head or has_controls or text.head.startswith("%PDF-"):
        raise InputError(
            f"{text.path} is a binary file, or text with NUL or other control characters. For "
            "token ids set data.format to their type, such as uint16; unpack an archive, and "
            "save a document as text or a spreadsheet as CSV"
        )


def structure_of(head: str, fields: Fields) -> str | None:
    """What a text that begins with `head` looks like, if not prose."""
    if JSON_OBJECTS.match(head) or JSON_STRINGS.match(head):
        return "JSON"
    if MARKUP.match(head):
        return "markup"
    lines = [re.sub(r'"[^"]*"', "cell", line) for line in head.splitlines()[:4] if line.strip()]
    counts = ({len(separator.findall(line)) for line in lines} for separator in SEPARATORS)
    is_regular = len(lines) > 2 and any(len(found) == 1 and 0 not in found for found in counts)
    return "a table" if is_regular or _has_header(head, fields) else None


def read_records(file: io.BufferedReader, path: Path, format: str, fields: Fields) -> FileRecords:
    if format in ("parquet", "arrow"):
        return _columnar_records(file, path, format, fields)
    text = TextFile(file, path)
    if format in ("csv", "tsv"):
        return _csv_records(text, fields)
    # Both layouts of JSON go by both extensions.
    if text.head.lstrip().startswith("["):
        return _json_records(text, "item")
    if re.match(r"\s*\{[ \t]*[\r\n]", text.head):  # objects that are indented over several lines
        return _json_records(text, "")
    return _json_line_records(text)


def too_long() -> str:
    return (
        f"a record may have {MAX_RECORD:,} characters at most; "
        "split this one, or give it as a text file, which may have any size"
    )


def _format_of_content(text: TextFile, options: ReadOptions) -> str:
    if JSON_OBJECTS.match(text.head) or text.head.startswith('{"'):
        return "json"
    if _has_header(text.head, options.fields):
        return "csv"
    if text.encoding.endswith(("-le", "-be")):
        raise InputError(
            f"{text.path} is binary, or {text.encoding.upper()} without a byte-order mark. Set "
            "data.format: to the type of its token ids, such as uint16, or to text"
        )
    return "text"


def _has_header(head: str, fields: Fields) -> bool:
    header = _find_header(iter(head.splitlines()[:1]), fields)
    return header is not None and len(header.names) > 1


class _Header(NamedTuple):
    """A table's column names, and the dialect that its header line is written in."""

    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


def _find_header(lines: Iterator[str], fields: Fields) -> _Header | None:
    """Read up to the first line that names the `fields`, in any letter case.

    Only narrower lines, such as titles, may be above it. After one as wide, it is taken for a row.
    """
    widest_above = dict.fromkeys(DELIMITERS, 0)
    spellings = {name.casefold(): name for name in fields.known}
    for line, delimiter in ((line, each) for line in lines for each in DELIMITERS):
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            respelled = {key: name for key, name in spellings.items() if name not in names}
            names = [respelled.get(name.casefold(), name) for name in names]
            width = len(names) - names.count("")
            if fields.among(names) and widest_above[delimiter] < max(width, 2):
                spaced = line.count(f"{delimiter} ") >= len(names) - 1 > 0
                return _Header(names, delimiter if len(names) > 1 else NO_DELIMITER, spaced)
            widest_above[delimiter] = max(widest_above[delimiter], width)
    return None


def _json_line_records(text: TextFile) -> FileRecords:
    decode = json.JSONDecoder(strict=False).decode

    def parsed(line: str) -> dict[str, Any] | Unreadable:
        if _has_bad_bytes(line):
            return Unreadable(NOT_UNICODE)
        try:
            record, reason = decode(line), "it is not a JSON object"
        except (ValueError, RecursionError) as error:
            record, reason = None, f"bad JSON ({re.sub('line 1 | [(]char.*', '', str(error))})"
        advice = 'Each line must be one whole object, such as {"text": "..."}'
        return record if isinstance(record, dict) else Unreadable(f"{reason}. {advice}")

    text.escape_bad_bytes()
    lines = text.lines(MAX_RECORD + 1)
    for line in lines:
        if len(line) > MAX_RECORD and not line.endswith("\n"):
            yield f"line {text.line}", Unreadable(too_long())
            next((rest for rest in lines if rest.endswith("\n")), None)
        elif line := line.lstrip("\ufeff").strip():  # `cat` keeps each file's byte-order mark
            yield f"line {text.line}", parsed(line)


def _has_bad_bytes(text: str) -> bool:
    return not text.isascii() and SURROGATE.search(text) is not None


def _json_records(text: TextFile, prefix: str) -> FileRecords:
    """The objects at ijson's `prefix`: "item" for an array's, and "" for those at the top level."""
    for number, record in enumerate(_json_values(text, prefix), 1):
        if isinstance(record, dict):
            yield f"record {number}, which ends on line {text.line}", record
        else:
            yield f"record {number}", Unreadable('it is not a JSON object, such as {"text": "..."}')


def _json_values(text: TextFile, prefix: str) -> Iterator[object]:
    # The C backend garbles half of a surrogate pair, which crawled text often has.
    backend, parsed, unparsed = ijson.get_backend("python"), ijson.sendable_list(), 0
    parser = backend.items_coro(parsed, prefix, multiple_values=True, use_float=True)
    try:
        for block in text.lines(JSON_BLOCK):
            parser.send(block.encode())
            unparsed = 0 if parsed else unparsed + len(block)
            if unparsed > MAX_RECORD:
                raise InputError(f"{text.path}, line {text.line}: {too_long()}")
            yield from parsed
            parsed.clear()
        parser.close()
        yield from parsed
    except (ijson.JSONError, ValueError) as error:
        raise InputError(f"{text.path}, line {text.line}: bad JSON ({error!s:.80})") from error
    finally:
        with contextlib.suppress(ijson.JSONError, ValueError):  # the reader may stop at any record
            parser.close()


def _csv_records(text: TextFile, fields: Fields) -> FileRecords:
    """Titles above the header, empty rows and repeats of the header are left out."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    text.escape_bad_bytes()
    lines = _whole_lines(text)
    if (header := _find_header(itertools.islice(lines, MAX_LINES_ABOVE_HEADER), fields)) is None:
        if first := text.head.strip().splitlines()[:1]:
            raise fields.missing(str(text.path), re.split(f"[{DELIMITERS}]", first[0]))
        return
    names, wanted = header.names, fields.among(header.names)
    if repeated := [name for name in fields.columns(names) if names.count(name) > 1]:
        raise InputError(f'{text.path} has several columns named "{repeated[0]}"; rename one')
    needed, folded = max(map(names.index, wanted)) + 1, [name.casefold() for name in names]
    advice = "A cell with a delimiter, a quote or a line end must be in quotes, its own doubled"
    place = f"line {text.line + 1}"  # where the next row starts
    for row, row_lines in _csv_rows(lines, header):
        if isinstance(row, csv.Error):
            if len(row_lines) > 1:  # a stray quote may have swallowed any number of good rows
                raise InputError(f"{text.path}, {place}: bad CSV ({row}). {advice}") from row
            yield place, Unreadable(f"bad CSV ({row}). {advice}")
        elif header.delimiter == "\t" and _are_whole_rows(row_lines, len(names)):
            raise InputError(
                f"{text.path}, {place}: a quote joins {len(row_lines)} lines that look like "
                f"rows of their own. {advice}; if they are one row, save the table as CSV"
            )
        elif any(map(_has_bad_bytes, row_lines)):
            yield place, Unreadable(NOT_UNICODE)
        elif any(cells := [cell.strip().casefold() for cell in row]):
            if len(row) < needed or any(cells[len(names) :]):
                counts = f"it has {len(row)} cell(s), and the header has {len(names)}"
                yield place, Unreadable(f"{counts}. {advice}")
            elif cells != folded or len(names) == 1:
                yield place, dict(zip(names, row, strict=False))
        place = f"line {text.line + 1}"


def _csv_rows(
    lines: Iterator[str], header: _Header
) -> Iterator[tuple[list[str] | csv.Error, list[str]]]:
    """Each row or its fault, with the lines that it was read from."""
    lines, read = itertools.tee(lines)
    rows = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        done = rows.line_num
        try:
            row: list[str] | csv.Error = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            row = error
        yield row, list(itertools.islice(read, rows.line_num - done))


def _whole_lines(text: TextFile) -> Iterator[str]:
    for line in text.lines(MAX_RECORD + 1):
        if len(line) > MAX_RECORD and not line.endswith("\n"):
            raise InputError(f"{text.path}, line {text.line}: {too_long()}")
        yield line


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Many TSV files use no quoting, so a quote that begins a cell there may just be text."""
    filled = [line for line in lines if line.strip()]
    is_indented = any(line.startswith("\t") for line in filled[1:])  # as code in one cell is
    return len(filled) > 1 and not is_indented and all(x.count("\t") == width - 1 for x in filled)


def _columnar_records(
    file: io.BufferedReader, path: Path, format: str, fields: Fields
) -> FileRecords:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise InputError(
            f"reading {path} needs pyarrow: pip install 'lockstep-runner[parquet]'"
        ) from error
    try:
        if format == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            batches = table.iter_batches(
                ROWS_AT_A_TIME, columns=fields.columns(names), use_threads=False
            )
        elif file.peek().startswith(b"ARROW1"):  # Arrow's file format, or Feather
            table = pyarrow.ipc.open_file(file)
            names = table.schema.names
            batches = map(table.get_batch, range(table.num_record_batches))
        else:  # Arrow's stream format, which `datasets` writes
            batches = pyarrow.ipc.open_stream(file)
            names = batches.schema.names
        if not (columns := fields.columns(names)):
            raise fields.missing(str(path), names)
        rows = (
            row
            for batch in batches
            for start in range(0, len(batch), ROWS_AT_A_TIME)
            for row in batch.select(columns).slice(start, ROWS_AT_A_TIME).to_pylist()
        )
        for number, row in enumerate(rows, 1):
            yield f"row {number}", {name: _without_padding(cell) for name, cell in row.items()}
    except (pyarrow.ArrowException, UnicodeError, OSError) as error:
        raise InputError(
            f"{path} is not a whole {format.title()} file ({error}); copy it again"
        ) from error


def _without_padding(value: object) -> object:
    """A cell as JSON would hold it. A struct has all rows' fields, null where a row lacks one."""
    if isinstance(value, dict):
        return {name: _without_padding(each) for name, each in value.items() if each is not None}
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], tuple):  # the pairs of a map
        return {name: _without_padding(each) for name, each in value}
    return list(map(_without_padding, value))
