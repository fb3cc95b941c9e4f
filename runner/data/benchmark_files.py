"""The records of a benchmark, for `eval.choices` and `eval.generate`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from runner.data.preprocessing.decoding import opened
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.formats import ReadOptions, Unreadable, detect_format, read_records
from runner.data.preprocessing.input_files import find, splits_by_name
from runner.errors import InputError


class BenchmarkRecord(NamedTuple):
    values: dict[str, Any]
    place: str  # the file and the line
    all_text: bool  # as in CSV, which spells numbers and lists out


def benchmark_records(
    key: str, path: str, fields: Fields, needed: str, *, one_split: bool = False
) -> Iterator[BenchmarkRecord]:
    """`needed` names a record's fields, for errors. `one_split` refuses a folder of several."""
    options, is_empty = ReadOptions(fields), True
    found = find(key, path, options, held_out_too=one_split)
    if found.tokens:
        raise InputError(f"{key}={path} holds tokens, and not records of {needed}")
    if one_split and (held_out := splits_by_name(found.documents)[0]):
        raise InputError(
            f"{key}={path} holds a training split too; name the one to score, such as "
            f"{next(iter(held_out))}"
        )
    for file in found.documents:
        if (format := detect_format(file, options).format) == "text":
            raise InputError(
                f"{key}: {file} is plain text. It should be JSON Lines, JSON, CSV, TSV, Parquet or "
                f"Arrow, with that extension and the fields {needed}"
            )
        with opened(file) as stream:
            for place, values in read_records(stream, file, format, fields):
                if isinstance(values, Unreadable):
                    raise InputError(f"{file}, {place}: {values.reason}")
                is_empty = False
                yield BenchmarkRecord(values, f"{file}, {place}", format in ("csv", "tsv"))
    if is_empty:
        raise InputError(f"{key}={path} holds no question")
