"""Deciding a file's format: by `data.format`, or else by its name, or else by how it begins."""

import re
from pathlib import Path
from typing import NamedTuple

from runner.config.data import TOKEN_TYPES, DataConfig
from runner.data.preprocessing.decoding import TextFile, opened
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.records import find_header
from runner.errors import InputError

SUFFIXES = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **{".json": "json", ".csv": "csv", ".tsv": "tsv"},
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")

JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
JSON_STRINGS = re.compile(r'\s*\[\s*"([^"\\\n]|\\.)*"\s*[,\]]')
MARKUP = re.compile(r"\s*(<\?xml|<!doctype|<html|\{\\rtf)", re.IGNORECASE)
# Tabs, and punctuation that prose would follow with a space.
SEPARATORS = tuple(map(re.compile, (r"(?<=\S)\t", r",(?=\S)", r";(?=\S)", r"\|(?=\S)")))
CONTROL = re.compile(r"[\x01-\x07\x0b\x0e-\x1a\x1c-\x1f]")  # logs and man pages have the others


class ReadOptions(NamedTuple):
    """The `data.*` keys that decide which documents a file holds."""

    fields: Fields = Fields()
    format: str = "auto"
    skips_bad_records: bool = False

    @classmethod
    def of(cls, data: DataConfig) -> "ReadOptions":
        fields = Fields(
            data.text_field, data.prompt_field, data.completion_field, data.messages_field
        )
        return cls(fields, data.format, data.bad_records == "skip")

    @property
    def document_format(self) -> str | None:
        """`format`, if it names a format of documents."""
        return None if self.format in ("auto", *TOKEN_TYPES) else self.format


class Detected(NamedTuple):
    format: str
    resembles: str | None = None  # for a file that is read as text, but doesn't look like prose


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
    header = find_header(iter(head.splitlines()[:1]), fields)
    return header is not None and len(header.names) > 1
