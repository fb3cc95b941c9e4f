"""`data.bad_records`, and fields that the data doesn't have."""

import io
import json

import pyarrow.parquet
import pytest

from runner.__main__ import main
from runner.data.preprocessing import formats, tokenizing
from runner.errors import InputError
from tests.support import refusal
from tests.support.corpora import byte_ids, json_lines, tokens_of, write

ONE, TWO = b'{"text": "one"}\n', b'{"text": "two"}\n'
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO())
    return content.getvalue()


CASES = {
    "syntax.jsonl": (ONE + b'{"text": "cut\n' + TWO, "line 2"),
    "first.jsonl": (b'{"text": 3}\n' + ONE + TWO, "line 1"),
    "list.jsonl": (ONE + b"[1]\n" + TWO, "line 2"),
    "field.jsonl": (ONE + TWO + b'{"txet": "x"}', "line 3"),
    "latin.jsonl": (ONE + b'{"text": "caf\xe9"}\n' + TWO, "line 2"),
    "long.jsonl": (ONE + b'{"text": "' + b"x" * 2500 + b'"}\n' + TWO, "line 2"),
    "turn.jsonl": (ONE + b'{"messages": [{"role": "user"}, 3]}\n' + TWO, "line 2"),
    "array.json": (b"[" + ONE + b", null, " + TWO + b"]", "record 2"),
    "cells.csv": (b"id,text\n1,one\n2,a,b\n3,two\n", "line 3"),
    "quote.csv": (b'id,text\n1,one\n2,"a"b\n3,two\n', "line 3"),
    "latin.tsv": (b"id\ttext\n1\tone\n2\tcaf\xe9\n3\ttwo\n", "line 3"),
    "null.parquet": (parquet(text=["one", None, "two"]), "row 2"),
}


@pytest.mark.fast
@pytest.mark.parametrize("name", CASES)
def test_a_bad_record_is_refused_or_else_skipped_and_named(tmp_path, console, monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_RECORD", 1000)
    content, place = CASES[name]
    path = write(tmp_path / name, content)
    for _ in ("tokenized", "from the cache"):
        assert tokens_of(path, bad_records="skip") == byte_ids(["one", "two"])
        assert f"skipped 1 bad record(s):\n  {path}, {place}" in console()
    with pytest.raises(InputError, match=f"{place}.*data.bad_records=skip"):
        tokens_of(path)


@pytest.mark.fast
def test_a_bad_text_file_is_skipped_whole(tmp_path, console):
    late = b"fine so far\n" * 5000 + b"caf\xe9"
    for name, content in {"a.txt": b"one\n", "b.txt": late, "c.txt": bytes(99)}.items():
        write(tmp_path / name, content)
    with pytest.raises(InputError, match=r"data\.bad_records=skip"):
        tokens_of(tmp_path)
    assert tokens_of(tmp_path, bad_records="skip") == byte_ids(["one\n"])
    assert "skipped 2 bad record(s)" in console()


@pytest.mark.fast
def test_all_are_counted_and_the_first_few_named(tmp_path, console, monkeypatch):
    monkeypatch.setattr(tokenizing, "BATCH", 200)
    path = write(tmp_path / "a.jsonl", (ONE + b"?\n") * 30)
    assert tokens_of(path, bad_records="skip") == byte_ids(["one"] * 30)
    said = console()
    assert "skipped 30 bad" in said and said.count("bad JSON") == 5 and "line 10:" in said


@pytest.mark.fast
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"txet": "x"}\n' * 3, "no text, and skipped 3"),
        ("a.csv", b'id,text\n1,"open\n2,one\n3,two\n', "line 2: bad CSV"),
        ("a.json", b"[" + ONE + b", ?, " + TWO + b"]", "bad JSON"),
    ],
)
def test_skipping_never_hides_the_loss_of_a_files_rest(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        tokens_of(write(tmp_path / name, content), bad_records="skip")


def test_a_conversation_without_an_answer_is_a_bad_record(tmp_path, capfd):
    chats = [[("user", f"{n}+1?"), ("assistant", f"{n + 1}")] for n in range(5)]
    chats.insert(3, [("user", "Anyone?")])
    rows = ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats)
    keys = ["task=samples", "data.split=[1,0,0]", "data.seq_len=512", "train.global_batch=1"]
    keys += [f"data.path={write(tmp_path / 'a.jsonl', json_lines(rows))}"]
    keys += [f"data.chat_template={write(tmp_path / 'a.jinja', TEMPLATE)}"]
    assert "data.bad_records=skip" in refusal(capfd, *keys)
    assert main([*keys, "data.bad_records=skip"]) == 0
    shown, said = capfd.readouterr()
    assert shown.count("--- record of") == 5 and "Anyone?" not in shown
    assert "skipped 1 bad record" in said and "line 4" in said


ROW = {"question": "Q", "answer": "A", "text": "unrelated"}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    "keys",
    [
        "data.prompt_field=question data.completion_field=answr",
        "data.prompt_field=question data.bad_records=skip data.completion_field=answr",
        "data.prompt_field=qestion data.completion_field=answr",
        "data.messages_field=dialog",
        "data.text_field=question data.completion_field=answer",
    ],
)
def test_a_field_that_is_named_and_never_read_is_refused(tmp_path, capfd, name, keys):
    contents = {
        "a.jsonl": json.dumps(ROW),
        "a.csv": f"{','.join(ROW)}\n{','.join(ROW.values())}\n",
        "a.parquet": parquet(**{column: [value] for column, value in ROW.items()}),
    }
    path = write(tmp_path / name, contents[name])
    assert keys.split()[-1] in refusal(capfd, "task=prepare", f"data.path={path}", *keys.split())


def test_named_fields_may_be_in_a_few_records_of_one_path(tmp_path):
    web = write(tmp_path / "web.jsonl", ONE)
    mixed = write(tmp_path / "mixed.jsonl", TWO * 150 + json.dumps(ROW).encode())
    keys = "data.prompt_field=question", "data.completion_field=answer"
    assert main(["task=prepare", f"data.path=[{web},{mixed}]", *keys]) == 0
