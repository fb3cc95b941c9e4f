"""Tables, `datasets` folders, bare token files, and which files of a folder are data."""

import csv
import io
import json
import struct

import numpy as np
import pyarrow
import pytest

from runner.errors import InputError
from tests.support import tiny_config
from tests.support.corpora import EOD, TEXTS, byte_ids, datasets_of, json_lines, tokens_of, write

pytestmark = pytest.mark.fast

CELLS = [*TEXTS, " a, b; c\td"]
IDS = [*range(10, 50), EOD, *range(50, 70)]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    ("name", "above", "header", "encoding"),
    [
        ("a.csv", "", "text", "utf-8"),
        ("a.CSV", "sep={0}\r\n", " Text ", "utf-8-sig"),
        ("a.tsv", "My texts{0}{0}\r\n\r\n", "TEXT", "utf-16"),
        ("export", "", "text", "utf-8"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, delimiter, name, above, header, encoding):
    head, rows = ["id", header, ""], [[n, text, ""] for n, text in enumerate(CELLS)]
    rows = [head, *rows[:2], ["", "", ""], [], head, *rows[2:]]
    content = above.format(delimiter) + table(rows, delimiter=delimiter)
    assert tokens_of(write(tmp_path / name, content.encode(encoding))) == byte_ids(CELLS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\none, two\n"a ""b"""\n', ["one, two", 'a "b"']),
        ('id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("prompt,completion\nQ0, A0\nQ1,A1", ["Q0 A0", "Q1A1"]),
        ("text,prompt,completion\nplain,,\n,Q,A\n", ["plain", "QA"]),
        (f"text\n{'long ' * 30_000}", ["long " * 30_000]),
    ],
    ids=["one column", "typed by hand", "pairs", "unused cells", "a long cell"],
)
def test_the_documents_of_a_table(tmp_path, content, expected):
    assert tokens_of(write(tmp_path / "a.csv", content)) == byte_ids(expected)


@pytest.mark.parametrize("header", ["Input,Output", "input,OUTPUT"])
def test_a_named_column_wins_over_a_usual_name_in_another_letter_case(tmp_path, header):
    path = write(tmp_path / "a.csv", f"{header}\nQ,A\n")
    assert tokens_of(path, prompt_field="Input", completion_field="Output") == byte_ids(["QA"])


def test_alpacas_layout_is_read_by_naming_its_fields(tmp_path):
    records = [{"instruction": f"Q{n}", "input": "", "output": f"A{n}"} for n in range(2)]
    path = write(tmp_path / "a.json", json.dumps(records, indent=4))
    fields = {"prompt_field": "instruction", "completion_field": "output"}
    assert tokens_of(path, **fields) == byte_ids(["Q0A0", "Q1A1"])


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a.txt", json_lines(["one", "two"]), "jsonl"),
        ("a.txt", "id\ttext\n1\tone\n2\ttwo\n", "tsv"),
        ("a.dat", "1,one\n2,two\n3,three\n", None),
        ("a.xml", "<?xml version='1.0'?>\n<a/>\n", None),
    ],
)
def test_structure_is_read_as_text_in_silence_only_if_told(
    tmp_path, console, name, content, format
):
    path = write(tmp_path / name, content)
    for _ in ("tokenized", "from the cache"):
        assert tokens_of(path) == byte_ids([content]) and "data.format" in console()
    assert tokens_of(path, format="text") == byte_ids([content]) and "warning" not in console()
    if format:
        assert tokens_of(tmp_path, format=format) == byte_ids(["one", "two"])


def test_notes_beside_the_data_are_left_out(tmp_path, console):
    notes = "CHANGELOG.md LICENSE-MIT.txt README.zh.md readme_en.md md5sums.txt NOTICE.txt"
    for name in [*notes.split(), "history.txt", "license_plates.txt"]:
        write(tmp_path / name, f"{name}\n")
    assert tokens_of(tmp_path) == byte_ids(["history.txt\n", "license_plates.txt\n"])
    assert "left out 6 file(s)" in console()


def test_a_folder_that_datasets_saved_gives_its_training_split_once(tmp_path, console):
    write(tmp_path / "dataset_dict.json", json.dumps({"splits": ["train", "test"]}))
    for split, texts in {"train": TEXTS, "test": ["held out"]}.items():
        state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        write(tmp_path / split / "state.json", json.dumps(state, indent=2))
        write(tmp_path / split / "dataset_info.json", "{}")
        content = pyarrow.table({"text": texts})
        for name in ("data-00000-of-00001.arrow", "cache-0123.arrow"):
            with pyarrow.ipc.new_stream(tmp_path / split / name, content.schema) as stream:
                stream.write_table(content, 3)
    assert tokens_of(tmp_path / "train") == byte_ids(TEXTS) and "warning" not in console()
    assert tokens_of(tmp_path) == byte_ids(TEXTS) and "for test/loss" in console()


def bare(dtype):
    return np.array(IDS, dtype).tobytes()


def llmc(magic, version, dtype):
    return struct.pack("<256i", magic, version, len(IDS), *[0] * 253) + bare(dtype)


def whole_sample(path, format):
    keys = "data.split=[0,1,0]", f"data.seq_len={len(IDS) - 1}", "data.isolate_documents=true"
    return datasets_of(tiny_config(f"data.path={path}", f"data.format={format}", *keys)).valid[0]


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("train.bin", bare("<u2"), "auto"),
        ("ids.ds", bare("<u2"), "uint16"),
        ("train.bin", bare("<u4"), "uint32"),
        ("shard_000001.bin", llmc(20240520, 1, "<u2"), "auto"),
        ("shard_000001.bin", llmc(20240520, 1, "<u2"), "uint16"),
        ("shard_000001.bin", llmc(20240801, 7, "<u4"), "auto"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bare_token_files_are_read_in_place(tmp_path, cache, name, content, format):
    for path in (write(tmp_path / name, content), tmp_path):
        sample = whole_sample(path, format)
        assert [*sample["tokens"], sample["labels"][-1]] == IDS
        assert sample["positions"].tolist() == [*range(41), *range(19)]
    assert not list(cache.glob("tokens/*"))


@pytest.mark.parametrize(
    ("name", "content", "format", "expected"),
    [
        ("corpus.bin", bare("<u2"), "auto", "no .idx beside it"),
        ("train.bin", bare("<u4"), "auto", "not uint16"),
        ("train.bin", bare("<u2")[:-1], "uint16", "no whole number"),
        ("a.bin", llmc(20240520, 1, "<u2")[:-2], "auto", "lacks the 61 tokens"),
        ("a.bin", llmc(20240801, 7, "<u4"), "uint16", "says uint32"),
        ("a.bin.gz", bare("<u2"), "uint16", "decompress it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_token_files_of_an_unknown_or_wrong_type_are_refused(
    tmp_path, name, content, format, expected
):
    with pytest.raises(InputError, match=expected):
        whole_sample(write(tmp_path / name, content), format)
