"""What counts as a record's answer, and the files of `eval.generate`."""

import csv
import json
from decimal import Decimal

import pyarrow.parquet
import pytest

from runner.config.data import DataConfig
from runner.data.answers import exact_match
from runner.data.problems import read_problems
from runner.errors import InputError
from runner.tokenizers.messages import Conversation
from tests.support.chats import turns
from tests.support.corpora import write_records

pytestmark = pytest.mark.fast

WORKED = "Each crate holds 60*20=<<60*20=1200>>1,200 pears.\n#### 1,200"


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Oslo", [" Oslo\n", r"So \boxed{Oslo}.", "Hm.\n#### Oslo"], ["oslo", "Oslo.", "In Oslo"]),
        ("021", ["021"], ["21"]),
        (72, ["72", "6*12\n#### 72", r"\boxed{1}, no: \boxed{72}"], ["072", "720", "It is 72"]),
        (72.0, ["72", "72.0"], ["7"]),
        ("72.0", ["72", "72.0"], ["720"]),
        (0, ["0"], [""]),
        (1e-5, ["0.00001"], ["0"]),
        (Decimal("2.5"), ["2.5"], ["2"]),
        (["yes", "true"], ["yes", "true"], ["no", "['yes', 'true']"]),
        (r"\frac{1}{2}", [r"$\boxed{\frac{1}{2}}$"], [r"\boxed{\frac{1}{2}", "2"]),
        ("4", ["<think>5</think>\n4", "5</think>4"], ["<think>4</think>5", r"<think>\boxed{4}"]),
        (
            WORKED,
            [WORKED, "1200", "It costs $1,200.00.", "#### 1200\n#### 7", "#### $1,200 for 3"],
            ["", "1200 or 7", "-1200", "1200.5", "1200\n#### 12000", "<think>Maybe 1200"],
        ),
        (
            WORKED,
            [r"\boxed{\$1{,}200} for 20", r"\boxed{1200 \text{ pears}}", "#### 1. Count\n1200"],
            [r"\boxed{\frac{1}{1200}}", r"\boxed{7}, not 1200", "#### 1200. Count\n7"],
        ),
        ("3-8\n#### -5", ["3-8=-5", "He has -$5", "\N{MINUS SIGN}5"], ["5", "10-5"]),
        ("x\n#### 3/4", ["#### 3/4", "3/4"], ["#### 3/5", "It is 3", "#### 3"]),
        ("x\n#### 3:30", ["#### 3:30"], ["#### 3:45"]),
        ("x\n#### 1", ["#### 1.1 Add\n\\boxed{1}", "#### 2nd step\n1"], ["#### 1/2", "#### 1x+2"]),
        (1200, ["#### 1,200", r"\boxed{1200.00}"], ["#### 1200x", "#### 1200-1"]),
        ("1/2\n#### 0.5", ["It is .50"], ["5"]),
        ("North.\n#### Oslo", ["Oslo", "Hm.\n#### Oslo"], ["North.", "#### Rome"]),
        (r"So $\boxed{12}$.", ["It is 12."], ["13"]),
    ],
)
def test_exact_match(answer, right, wrong):
    scores = {reply: exact_match(reply, {"answer": answer}) for reply in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize("answer", [None, "", " ", [], float("nan"), True, {"a": "b"}, [1, 2]])
def test_what_is_no_answer_is_an_error(answer):
    with pytest.raises(InputError, match='"answer"'):
        exact_match(str(answer), {"answer": answer})


def read(path, has_template=False, **data):
    return [each[:2] for each in read_problems("key", str(path), DataConfig(**data), has_template)]


def write_in_every_format(folder, records):
    write_records(folder / "a.jsonl", records)
    (folder / "a.json").write_text(json.dumps(records, indent=2), "utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "a.parquet")
    with (folder / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = (record.values() for record in records)
        csv.writer(file, delimiter=";").writerows([map(str.title, records[0]), *rows])
    return folder.iterdir()


@pytest.mark.parametrize(
    ("record", "has_template", "prompt", "answers"),
    [
        ({"question": "How?", "answer": WORKED}, False, "Question: How?\nAnswer:", [WORKED]),
        ({"question": "How?", "answer": WORKED}, True, Conversation(turns("How?")), [WORKED]),
        ({"prompt": "6*12= ", "answer": 72.0}, True, "6*12= ", ["72.0", "72"]),
        ({"prompt": "sort", "answer": "[1, 2]"}, True, "sort", ["[1, 2]"]),
        ({"prompt": turns("a"), "answer": ["b", "c"]}, True, Conversation(turns("a")), ["b", "c"]),
        ({"prompt": "a", "messages": turns("b", "c"), "answer": 1}, False, "a", ["1"]),
        (
            {"prompt": "a", "messages": turns("b", "c"), "system": "s", "answer": 1},
            True,
            Conversation(turns("b", system="s")),
            ["1"],
        ),
    ],
)
def test_every_format_gives_the_same_problems(record, has_template, prompt, answers, tmp_path):
    for path in write_in_every_format(tmp_path, [record] * 2):
        assert read(path, has_template) == [(prompt, answers)] * 2, path.name


def test_a_prompt_may_be_in_the_field_of_the_training_data_or_in_the_usual_one(tmp_path):
    records = [{"question": "a", "answer": "b"}, {"prompt": "c", "answer": "d"}]
    file = write_records(tmp_path / "a.jsonl", records)
    assert read(file, prompt_field="question") == [("a", ["b"]), ("c", ["d"])]


def test_a_folder_with_a_training_split_is_not_scored_whole(tmp_path):
    for split in ("train", "test"):
        table = pyarrow.Table.from_pylist([{"prompt": split, "answer": "a"}])
        pyarrow.parquet.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
    with pytest.raises(InputError, match=r"training split too.*test-00000-of-00001"):
        read(tmp_path)
    assert read(tmp_path / "test-*") == [("test", ["a"])]
