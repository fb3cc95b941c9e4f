"""Each form of a conversation gives the same tokens, in each file format."""

import csv
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from runner.errors import InputError
from tests.support.chats import prepared, turns, write_chats
from tests.support.corpora import byte_ids, json_lines, tokens_of, write

pytestmark = pytest.mark.fast

CHAT = turns('a "b"', "c", "d\n\né", "f", system="be brief")
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]
PARTS = [m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in CHAT]
ALPACA = {"instruction": "d", "input": "é", "output": "f"}
FORMS = {
    "messages": {"id": 1, "prompt": "a", "text": "rendered elsewhere", "messages": CHAT},
    "parts": {"messages": PARTS},
    "sharegpt": {"conversations": SHAREGPT},
    "system_beside": {"system": "be brief", "conversations": SHAREGPT[1:], "tools": ""},
    "alpaca": ALPACA | {"system": "be brief", "history": [['a "b"', "c"]], "text": "###"},
}


def write_table(path, record, spell):
    writer = csv.writer(text := io.StringIO(), delimiter="\t" if path.suffix == ".tsv" else ",")
    writer.writerows([record, [spell(v) if isinstance(v, list) else v for v in record.values()]])
    write(path, text.getvalue())


WRITERS = {
    "jsonl": lambda path, record: write(path, json_lines([record])),
    "json": lambda path, record: write(path, json.dumps([record], indent=2)),
    "csv": lambda path, record: write_table(path, record, json.dumps),
    "pandas.tsv": lambda path, record: write_table(path, record, repr),
    "parquet": lambda path, r: pyarrow.parquet.write_table(pyarrow.Table.from_pylist([r]), path),
    "arrow": lambda path, r: pyarrow.feather.write_feather(pyarrow.Table.from_pylist([r]), path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_form_in_every_format(suffix, chat_model, tmp_path):
    expected = prepared(write_chats(tmp_path / "plain.jsonl", [CHAT]), chat_model)
    assert expected[0][1] == ["c<|eot|>", "f<|eot|>"]
    for name, record in FORMS.items():
        WRITERS[suffix](path := tmp_path / f"{name}.{suffix}", record)
        assert prepared(path, chat_model) == expected, name


def test_another_field_and_a_prompt_and_completion_of_messages(chat_model, tmp_path):
    records = [{"chosen": CHAT, "messages": []}, {"prompt": CHAT[:4], "completion": CHAT[4:]}]
    path = write(tmp_path / "a.jsonl", json_lines(records))
    whole, completed = prepared(path, chat_model, messages_field="chosen")
    assert completed == (whole[0], ["f<|eot|>"])


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        (FORMS["alpaca"], {"messages_field": None}),
        (FORMS["alpaca"], {"text_field": "output"}),
        ({"text": "a forum", "messages": 12}, {}),
    ],
)
def test_text_beside_a_conversation_is_read_on_request(record, keys, tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines([record]))
    assert tokens_of(path, **keys) == byte_ids([record[keys.get("text_field", "text")]])


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_text_beside_a_conversation_is_read_without_a_template(tokenizer, tmp_path, console):
    path = write(tmp_path / "a.jsonl", json_lines([FORMS["alpaca"]] * 2))
    assert [learned for _, learned in prepared(path, tokenizer)] == [["###<|endoftext|>"]] * 2
    assert 'line 1: "text" is read in place of the conversation' in console()


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": []}, "not a list of messages"),
        ({"messages": None}, "is null, not a list"),
        ({"messages": "hello"}, "not a list in JSON"),
        ({"messages": ["hello"]}, "message 1 .* not an object"),
        ({"messages": [{"content": "a"}]}, 'message 1 has no "role"'),
        ({"messages": turns("a", None)}, 'message 2 has no "content"'),
        ({"messages": turns("a", 5)}, "message 2 has the content 5"),
        ({"messages": turns([{"type": "image_url"}], "a")}, 'type "image_url"'),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "has tool_calls that are not"),
        ({"conversations": [{"from": "function_call", "value": "a"}]}, 'has the function_call "a"'),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, 'role "narrator"'),
        ({"messages": [CHAT[2] | {"weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": [CHAT[2] | {"loss": False, "weight": 1}]}, "keys that disagree"),
        ({"messages": [CHAT[2] | {"thinking": "a", "reasoning": "b"}]}, "two different texts"),
        ({"messages": CHAT, "system": "be long"}, '"system" differs'),
        ({"messages": CHAT, "chat_template_kwargs": [1]}, "not an object"),
        ({"messages": CHAT, "chat_template_kwargs": {"messages": 1}}, "can't set messages"),
        ({"instruction": "a", "output": None}, '"output" is null'),
        ({"instruction": "", "output": "a"}, '"instruction" is empty'),
        ({"dialog": CHAT}, 'its fields: "dialog".*data.messages_field'),
    ],
)
def test_a_malformed_conversation_is_named_by_file_and_line(record, said, chat_model, tmp_path):
    path = write(tmp_path / "chats.jsonl", json_lines([{"messages": CHAT}] * 2 + [record]))
    with pytest.raises(InputError, match=f"chats.jsonl, line 3: .*{said}"):
        prepared(path, chat_model)
