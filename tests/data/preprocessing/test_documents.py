import bz2
import codecs
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from xopen import zstd

from runner.data.preprocessing import documents, formats
from runner.data.preprocessing.formats import ReadOptions
from runner.errors import InputError
from tests.support import refusal
from tests.support.corpora import TEXTS, byte_ids, json_lines, tokens_of, write

PROSE = "Première ligne\n\n  世界 🙂\nlast\n"
LINES = json_lines(TEXTS)

SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16, unmarked": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines around": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "joined gzip": lambda text: b"".join(gzip.compress(t.encode()) for t in (text[:9], text[9:])),
    "xz": lambda text: lzma.compress(text.encode("utf-8-sig")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd": lambda text: zstd.compress(text.encode()),
    "joined zstd": lambda text: b"".join(
        zstd.compress(part.encode()) for part in (text[:9], text[9:])
    ),
}


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def feather(**columns):
    pyarrow.feather.write_feather(pyarrow.table(columns), file := io.BytesIO(), chunksize=3)
    return file.getvalue()


@pytest.mark.fast
@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, way):
    assert tokens_of(write(tmp_path / "mon été [1].TXT", SAVED[way](PROSE))) == byte_ids([PROSE])
    assert tokens_of(write(tmp_path / "my data.JSONL", SAVED[way](LINES))) == byte_ids(TEXTS)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.replace("\n", "\n \n\ufeff")),
        ("a.ndjson", json_lines([{"id": 1, "text": text} for text in ["", *TEXTS]])),
        ("a.json.GZ", gzip.compress(LINES.encode())),
        ("a.jsonl.zst", zstd.compress(LINES.encode())),
        ("no_extension", LINES),
        ("part-00000.gz", gzip.compress(LINES.encode())),
        ("part-00000", b"\n " + LINES.encode()),
        ("marked.dat", LINES.encode("utf-16")),
        ("unpacked.jsonl.gz", LINES),
        ("pzstd.jsonl.zst", b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(LINES.encode())),
        ("a.json", json.dumps([{"text": text, "n": 1.5} for text in TEXTS], indent=2)),
        ("a.json.xz", lzma.compress(json.dumps([{"text": t} for t in TEXTS]).encode("utf-16"))),
        ("array", json.dumps([{"text": text} for text in TEXTS])),
        ("jq.json", "".join(json.dumps({"text": text}, indent=2) + "\n" for text in TEXTS)),
        ("nulls.jsonl", json_lines({"text": t, "prompt": None, "completion": None} for t in TEXTS)),
        ("nulls.parquet", parquet(text=TEXTS, prompt=[None] * 4, completion=[None] * 4)),
        ("a.feather", feather(id=range(4), text=TEXTS)),
        ("a.PARQUET", parquet(id=range(4), text=TEXTS)),
        ("a.parquet.gzip", parquet(text=pyarrow.array(TEXTS, pyarrow.large_string()))),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_format_of_records(tmp_path, name, content):
    assert tokens_of(write(tmp_path / name, content)) == byte_ids(TEXTS)


@pytest.mark.fast
def test_the_text_field_can_be_chosen_and_is_part_of_the_caches_key(tmp_path):
    records = json_lines([{"text": "a", "body": "b"}]), parquet(text=["a"], body=["b"])
    for path in map(write, (tmp_path / "a.jsonl", tmp_path / "a.parquet"), records):
        assert tokens_of(path) == byte_ids("a")
        assert tokens_of(path, text_field="body") == byte_ids("b")


@pytest.mark.fast
def test_line_separators_inside_a_record_stay_and_half_an_emoji_is_replaced(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": "a\u2028b\\r\\n\\ud83d"}')
    assert tokens_of(path) == byte_ids(["a\u2028b\r\n\ufffd"])
    path = write(tmp_path / "a.json", '[{"text": "\\ud83dx\\ude42"}]')
    assert tokens_of(path) == byte_ids(["\ufffdx\ufffd"])


@pytest.mark.fast
def test_folders_and_globs_are_read_in_order_of_name(tmp_path, capfd):
    from runner.tracking.logs import set_up_console

    set_up_console(prints=True)
    for name in ("b/2.txt", "a.txt", "b/1.TXT", ".git/x.txt", "b/._1.TXT", "README.md", "z.py"):
        write(tmp_path / name, f"{name}\n")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert tokens_of(tmp_path) == byte_ids(["a.txt\n", "b/1.TXT\n", "b/2.txt\n"])
    assert "left out 2 file(s)" in capfd.readouterr().err
    assert tokens_of(tmp_path / "[az].*") == byte_ids(["a.txt\n", "z.py\n"])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", b"fine\n" * 9000 + "café".encode("latin-1"), "line 9001: this is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\r\n{"text": "\xe9"}', "line 2: this is not UTF-8"),
        ("a.txt", "abc".encode("utf-16")[:-1], "line 1: this is not UTF-8 or UTF-16"),
        ("a.jsonl", LINES + '\n{"text": "cut', "line 6: bad JSON"),
        ("a.jsonl", LINES + "[" * 100_000, "line 5: bad JSON"),
        (
            "a.jsonl",
            LINES + '{"body": "x"}',
            'line 5: there is no field "text" (its fields: "body")',
        ),
        ("a.jsonl", LINES + '{"text": null}', 'line 5: "text" is null'),
        ("a.jsonl", '{"prompt": "a", "completion": 7}', 'line 1: "completion" is 7'),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "bad JSON"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: bad JSON"),
        ("a.json", '[{"text": "a"}, "b"]', "record 2: it is not a JSON object"),
        ("a.json", '[{"instruction": "a", "reply": "b"}]', 'fields: "instruction", "reply"'),
        ("a.csv", "id,body\n1,a\n", 'no field "text" (its fields: "id", "body")'),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: it has 3 cell(s)"),
        ("a.csv", "prompt,completion\nQ\n", "line 2: it has 1 cell(s)"),
        ("a.csv", 'id,text\n1,"cut\n2,b\n', "line 2: bad CSV"),
        ("a.csv", "kind,body\ntext,a\ncode,b\n", 'no field "text"'),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.txt", b"fine\n" * 9000 + bytes(8192), "line 9001: there are NUL"),
        ("ids.ds", b"\x0d\0\x06\1\x22\1\1\1" * 99, "data.format"),
        ("ids.txt", b"\x0d\0\x06\1\x0b\0\1\1" * 99, "data.format"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.arrow", feather(text=TEXTS)[:-20], "not a whole Arrow file"),
        ("a.txt.bz2", bz2.compress(b"text")[:-4], "cut short"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cut short"),
        ("a.jsonl.zst", zstd.compress(LINES.encode())[:-4], "cut short"),
        ("a.txt.xz", lzma.compress(b"text")[:-4], "cut short"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a binary file"),
        ("a.parquet", parquet(text=TEXTS)[:-20], "not a whole Parquet file"),
        ("a.parquet", parquet(body=TEXTS), 'no field "text"'),
        ("a.parquet", parquet(text=[*TEXTS, None]), 'row 5: "text" is null'),
        ("a.txt", "\n\n", "holds no text"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_broken_files_are_refused_and_nothing_is_written(tmp_path, capfd, name, content, expected):
    path, out = write(tmp_path / name, content), tmp_path / "out"
    message = refusal(capfd, "task=prepare", f"data.path={path}", f"prepare.out={out}/corpus")
    assert str(path) in message and expected in message
    assert not list(out.glob("*"))


@pytest.mark.fast
def test_a_record_has_a_limit_and_a_text_file_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD", 1000)
    lines = json_lines(["short", "x" * 1001])
    for name, content in {"a.jsonl": lines, "a.parquet": parquet(text=["", "x" * 1001])}.items():
        with pytest.raises(InputError, match=r"(line|row) 2: a record may have 1,000 characters"):
            tokens_of(write(tmp_path / name, content))
    assert tokens_of(write(tmp_path / "a.txt", lines)) == byte_ids([lines])


@pytest.mark.fast
def test_a_text_file_streams_even_as_one_line(tmp_path):
    path = write(tmp_path / "a.txt.gz", gzip.compress(b"word " * 4_000_000, compresslevel=1))
    tracemalloc.start()
    with path.open("rb", buffering=4096) as file:  # the default depends on the Python and the disk
        chunks = documents.read_chunks(file, path, "text", ReadOptions())
        size = sum(len(chunk.text) for chunk in chunks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 20_000_001 and peak < 1_000_000
