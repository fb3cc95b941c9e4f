"""Preferences and prompts, from files to samples."""

import csv
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers

from runner.__main__ import main
from runner.config.timeline import Progress
from runner.data.datasets import build_datasets
from runner.data.iterators import sample_counts
from runner.data.preprocessing.corpus import prepare_corpus
from runner.errors import InputError
from runner.train.objectives import sample_format_of
from runner.train.objectives.rows import Packing, rows_of
from tests.support import refusal, tiny, tiny_config
from tests.support.chats import save_tokenizer, their_ids, turns
from tests.support.corpora import json_lines, write

END = 256
ASKED = turns("is it red", "no", "the cat", system="sleeps")
YES, NO = ({"role": "assistant", "content": text} for text in ("the small cat", "no"))
SHAREGPT = {"user": "human", "assistant": "gpt", "system": "system"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), "tagged")


def samples_of(path, objective, *keys):
    """All of the file's, in its order."""
    keys = f"objective.name={objective}", f"data.path={path}", "data.split=[0,1,0]", *keys
    config = tiny_config("model.vocab_size=2000", "model.max_positions=128", *keys)
    counts = sample_counts(config, Progress())
    found = build_datasets(
        config, prepare_corpus(config.data), counts, (), sample_format_of(config)
    )
    return [found.valid[index] for index in range(len(found.valid))]


def learned(sample):
    """For each side: what comes before its first label, and its labels."""
    starts = (sample["labels"] >= 0).argmax(1) + 1
    return [
        (tokens[:start].tolist(), labels[labels >= 0].tolist())
        for tokens, labels, start in zip(sample["tokens"], sample["labels"], starts, strict=True)
    ]


def sharegpt(message):
    return {"from": SHAREGPT[message["role"]], "value": message["content"]}


@pytest.mark.fast
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": [YES], "rejected": [NO]},
        {"chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {"prompt": "is it red", "chosen": [*ASKED, YES], "rejected": [*ASKED, NO], "score": 1.5},
        {"prompt": ASKED, "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {"prompt": ASKED, "chosen": [ASKED[-1], YES], "rejected": [ASKED[-1], NO]},
        {
            "prompt": "the cat",
            "messages": [*ASKED, YES],
            "chosen": YES["content"],
            "rejected": "no",
        },
        {"system": "sleeps", "history": [["is it red", "no"]], "instruction": "the cat"}
        | {"chosen": "the small cat", "rejected": "no"},
        {"prompt": ASKED, "chosen": "the small cat", "rejected": "no"},
        {"system": "sleeps", "messages": ASKED[1:], "chosen": YES, "rejected": NO},
        {"conversations": [*map(sharegpt, ASKED)], "chosen": sharegpt(YES), "rejected": [NO]},
    ],
)
def test_each_form_of_a_preference_has_the_ids_of_the_chat_template(record, tokenizer, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer)
    prompt = their_ids(theirs, ASKED, add_generation_prompt=True)
    whole = (their_ids(theirs, [*ASKED, reply]) for reply in (YES, NO))
    expected = [(prompt, ids[len(prompt) : -1]) for ids in whole]  # a newline follows the turn

    with (table := tmp_path / "pairs.csv").open("w", newline="") as file:  # as pandas writes lists
        csv.writer(file).writerows([record, map(str, record.values())])
    parquet = tmp_path / "pairs.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), parquet)
    for path in (write(tmp_path / "pairs.jsonl", json_lines([record])), table, parquet):
        (sample,) = samples_of(path, "dpo", f"data.tokenizer={tokenizer}", "data.seq_len=128")
        assert learned(sample) == expected, path.suffix


@pytest.mark.fast
@pytest.mark.parametrize("name", ["question", "prompt"])
def test_a_text_beside_a_system_text_is_a_conversation(name, tokenizer, tmp_path):
    record = {"system": "sleeps", name: "is it red", "chosen": "no", "rejected": "the cat"}
    path = write(tmp_path / "pairs.jsonl", json_lines([record]))
    (sample,) = samples_of(path, "dpo", f"data.tokenizer={tokenizer}", "data.seq_len=128")
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer)
    assert learned(sample)[0][0] == their_ids(theirs, ASKED[:2], add_generation_prompt=True)
    (rollout,) = samples_of(path, "grpo", f"data.tokenizer={tokenizer}", "data.seq_len=128")
    assert rollout["prompts"].item().ids == learned(sample)[0][0]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("record", "prompt", "chosen", "rejected"),
    [
        ({"prompt": "2+2=", "chosen": "4", "rejected": "44"}, b"2+2=", b"4", b"44"),
        ({"prompt": "Say:", "chosen": "", "rejected": "é"}, b"Say:", b"", "é".encode()),
        ({"chosen": "H: a A: yes", "rejected": "H: a A: no"}, b"H: a A: ", b"yes", b"no"),
        ({"prompt": "J", "chosen": '{"role": 1}', "rejected": "[]"}, b"J", b'{"role": 1}', b"[]"),
        ({"prompt": "", "chosen": "a", "rejected": "b"}, [END], b"a", b"b"),
    ],
)
def test_a_text_completion_ends_with_the_end_token(record, prompt, chosen, rejected, tmp_path):
    (sample,) = samples_of(write(tmp_path / "pairs.jsonl", json_lines([record])), "dpo")
    assert learned(sample) == [([*prompt], [*chosen, END]), ([*prompt], [*rejected, END])]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "a", "chosen": "b"}, 'needs the fields "chosen" and "rejected"'),
        ({"prompt": "a", "chosen": "b", "rejected": None}, '"rejected" is null'),
        ({"chosen": "b", "rejected": "c"}, "set data.prompt_field"),
        (
            {"context": "Is it red?", "chosen": "It is", "rejected": "It isn't"},
            "perhaps to context",
        ),
        ({"prompt": ASKED, "chosen": turns("a", "b"), "rejected": turns("a", "c")}, "their own"),
        ({"chosen": [YES], "rejected": [NO]}, "there is no prompt"),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "d")}, "must begin with the same"),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "b", "c")}, None),
        ({"chosen": turns("a", "b", "c"), "rejected": turns("a", "b", "d")}, "has no reply"),
        ({"prompt": ASKED, "chosen": [], "rejected": [NO]}, "not a list of messages"),
    ],
)
def test_a_bad_preference_is_refused_or_left_out_whole(record, expected, tokenizer, tmp_path):
    good = {"prompt": "is", "chosen": " it", "rejected": " red"}
    path = write(tmp_path / "pairs.jsonl", json_lines([good, record, good]))
    keys = f"data.tokenizer={tokenizer}", "data.seq_len=64"
    samples = samples_of(path, "dpo", *keys, "data.bad_records=skip")
    assert learned(samples[0]) == learned(samples[-1]) and len(samples) == 2 + (expected is None)
    if expected:
        with pytest.raises(InputError, match=f"line 2: .*{expected}"):
            samples_of(path, "dpo", *keys)


@pytest.mark.fast
def test_a_split_never_divides_a_pair_and_a_long_one_is_cut_or_dropped(tmp_path):
    records = [{"prompt": f"{n}", "chosen": "c" * n, "rejected": "r"} for n in range(10, 40)]
    path = write(tmp_path / "pairs.jsonl", json_lines(records))
    parts = [
        samples_of(path, "dpo", "data.seq_len=64", f"data.split={split}")
        for split in ("[0,1,2]", "[1,2,0]")
    ]
    prompts = [bytes(learned(sample)[1][0]).decode() for part in parts for sample in part]
    assert prompts == [record["prompt"] for record in records]
    cut = samples_of(path, "dpo")
    assert len(cut) == 30 and learned(cut[-1])[0][1] == [*b"c" * 14]
    assert len(samples_of(path, "dpo", "data.long_records=drop")) == 4


@pytest.mark.fast
def test_a_prompt_keeps_its_whole_record_and_only_its_completion_is_ever_cut(tmp_path):
    records = [
        {"prompt": "p" * n, "tests": [{"in": "é🙂", "out": n}], "x": None} for n in (3, 14, 16)
    ]
    path = write(tmp_path / "prompts.jsonl", json_lines(records))
    prompts = [s["prompts"].item() for s in samples_of(path, "grpo", "generate.max_tokens=5")]
    assert [(p.ids, p.max_tokens) for p in prompts] == [([*b"ppp"], 5), ([*b"p" * 14], 2)]
    assert [prompt.record for prompt in prompts] == records[:2]


@pytest.mark.fast
@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("packing", Packing)
def test_rows_hold_each_sequence_whole(packing, count):
    rng, config = random.Random(0), tiny_config()
    for _ in range(200):
        tokens, labels = np.zeros((count, 16), np.int64), np.full((count, 16), -100)
        for row in range(count):  # two letters make common beginnings likely
            start, stop = sorted(rng.choices(range(9), k=2))
            tokens[row], labels[row, start:stop] = rng.choices((1, 1, 1, 2), k=16), 7 + row
        samples = {"tokens": tokens, "labels": labels, "sample_ids": np.arange(count)}
        fields, places = rows_of(samples, packing, config)
        flat = {name: array.flatten() for name, array in fields.items()}
        assert np.count_nonzero(flat["labels"] >= 0) == np.count_nonzero(labels >= 0)
        for row, column in np.argwhere(labels >= 0):
            place = places[row, column]
            assert flat["labels"][place] == labels[row, column]
            if packing is Packing.PADDED:
                continue
            if "mask" in fields:
                seen = np.flatnonzero(fields["mask"][0, 0, place])
            else:
                seen = flat.get("unshared", np.arange(len(flat["tokens"])))
                place = flat["reshared"][place] if "reshared" in flat else place
                seen = seen[: place + 1][flat["documents"][: place + 1] == flat["documents"][place]]
            assert flat["tokens"][seen].tolist() == tokens[row, : column + 1].tolist()
            assert flat["positions"][seen].tolist() == list(range(column + 1))


def test_data_of_another_objective_is_refused(tmp_path, capfd):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    pairs, text = write(tmp_path / "pairs.jsonl", json_lines([pair] * 9)), tmp_path / "text.txt"
    prefix, run = tmp_path / "prepared", f"run_dir={tmp_path}/run"
    assert (
        main(["task=prepare", "objective=dpo", f"data.path={pairs}", f"prepare.out={prefix}"]) == 0
    )
    assert json.loads(prefix.with_suffix(".meta").read_text())["format"] == 2
    assert len(samples_of(prefix, "dpo")) == 9
    for keys, expected in {
        f"data.path={pairs}": "needs objective=dpo",
        f"data.path={prefix}": "holds preferences, but this objective reads documents",
        f"data.path={write(text, 'Some prose.')} objective=dpo": "is plain text",
        f"data.path={pairs} objective=grpo objective.group_size=2": 'record 1: it has no "answer"',
    }.items():
        assert expected in refusal(capfd, *tiny(run, *keys.split()))


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ("objective=dpo", "--- rejected ---\n2+2=5<|endoftext|>\n--- learns ---\n5<|endoftext|>"),
        ("objective=grpo objective.group_size=2", "2+2=\n--- its record ---\n{'prompt': '2+2='"),
    ],
)
def test_the_samples_of_a_step_are_shown(keys, shown, tmp_path, capfd):
    record = {"prompt": "2+2=", "chosen": "4", "rejected": "5", "answer": "4"}
    path = write(tmp_path / "pairs.jsonl", json_lines([record]))
    assert main(["task=samples", f"data.path={path}", "train.global_batch=2", *keys.split()]) == 0
    assert capfd.readouterr().out.count(shown) == 2


def test_a_new_models_length_grows_to_hold_a_prompt_and_its_completion(tmp_path, capfd):
    path = write(tmp_path / "long.jsonl", json_lines([{"prompt": "p" * 200, "answer": "4"}]))
    assert main(["task=samples", "objective=grpo", f"data.path={path}"]) == 0
    assert "data.seq_len=384, for records of up to 264 tokens" in capfd.readouterr().out
