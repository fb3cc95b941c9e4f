"""`data.packing=records`: every record once and whole, and the loss of records taken alone."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

from runner.__main__ import main
from runner.data.packing import pack
from runner.errors import InputError
from tests.support import assert_same_run, metrics, refusal, theirs, tiny_config, train
from tests.support.chats import random_chats, their_ids, turns, write_chats
from tests.support.corpora import EOD, datasets_of, json_lines, write, write_indexed

PACKED = ("data.packing=records", "data.seq_len=16")


def records_of(dataset, count=None):
    """The tokens and the labels of each record in the first samples."""
    records = []
    for sample in (dataset[i] for i in range(count or len(dataset))):
        assert {array.shape for array in sample.values()} == {sample["tokens"].shape}
        for number in np.unique(sample["documents"]):
            tokens, labels, positions = (
                sample[name][sample["documents"] == number].tolist()
                for name in ("tokens", "labels", "positions")
            )
            assert positions == list(range(len(tokens)))
            records += [(tokens, labels)] if max(labels) >= 0 else []
    return records


@pytest.mark.fast
@given(st.lists(st.integers(1, 30)))
def test_each_record_is_in_one_sample_that_has_room_for_it(lengths):
    lengths = np.array(lengths, np.int64)
    order, edges = pack(lengths, 30)
    assert sorted(order) == list(range(len(lengths))) and edges[-1] == len(lengths)
    assert all(0 < lengths[order[a:b]].sum() <= 30 for a, b in itertools.pairwise(edges))


@pytest.mark.fast
@pytest.mark.parametrize("count", [500, 20_000])
def test_samples_are_nearly_full(count):
    lengths = np.random.default_rng(0).integers(20, 401, count)
    assert lengths.sum() / (2048 * (len(pack(lengths, 2048)[1]) - 1)) > 0.97


@pytest.mark.fast
def test_the_splits_hold_each_record_once_and_the_seed_orders_training_alone(tmp_path):
    texts = [f"{number}" + "." * (number % 11) for number in range(90)]
    write(tmp_path / "in/a.jsonl", json_lines(texts[:50]))
    write(tmp_path / "in/b.jsonl", json_lines(texts[50:]))
    keys = *PACKED, f"data.path={tmp_path}/in", "data.split=[6,3,1]"
    one, again, other = (datasets_of(tiny_config(*keys, f"seed={seed}")) for seed in (1, 1, 2))
    trained, repeated, reordered = (records_of(d.train, d.epoch_size) for d in (one, again, other))
    parts = trained, *map(records_of, (one.valid, one.test))
    assert sorted(record for part in parts for record in part) == sorted(
        ([*text.encode(), EOD], [*text.encode()[1:], EOD, -100]) for text in texts
    )
    assert [len(part) for part in parts] == pytest.approx([54, 27, 9], abs=3)
    assert trained == repeated != reordered
    assert records_of(one.valid) == records_of(other.valid)


@pytest.mark.fast
def test_a_blend_of_megatrons_documents_and_of_prompts_with_completions(tmp_path):
    prefix = write_indexed(tmp_path / "old", [[[1, 2], [3]], [], [[9]], [[4, 5]]])
    pairs = write(tmp_path / "a.jsonl", json_lines([{"prompt": "ab", "completion": "c"}]))
    keys = f"data.path=[{prefix},{pairs}]", "data.weights=[1,1]", "data.split=[1,0,0]"
    assert sorted(records_of(datasets_of(tiny_config(*PACKED, *keys)).train, 2)) == [
        ([1, 2, 3], [2, 3, -100]),
        ([4, 5], [5, -100]),
        ([*b"abc", EOD], [-100, *b"c", EOD, -100]),
    ]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("choice", "kept", "said"),
    [
        ("truncate", [b"a" * 15, b"b" * 15 + b"c"], "1 are truncated, and 1 dropped"),
        ("drop", [b"a" * 15], "they are dropped, which loses 71.4%"),
    ],
)
def test_long_records_are_counted_and_truncated_or_dropped(choice, kept, said, tmp_path):
    pairs = [("a", "a" * 14), ("b" * 15, "cccc"), ("d" * 16, "eee")]
    path = write(tmp_path / "a.jsonl", json_lines({"prompt": p, "completion": c} for p, c in pairs))
    keys = f"data.path={path}", "data.split=[0,1,0]", f"data.long_records={choice}"
    datasets = datasets_of(tiny_config(*PACKED, *keys))
    assert sorted(ids for ids, _ in records_of(datasets.valid)) == [[*k, EOD][:16] for k in kept]
    (warning,) = datasets.warnings
    assert "2 of 3 records are longer than data.seq_len=16, with up to 20" in warning
    assert said in warning


def test_a_share_without_a_record_is_warned_of(tmp_path, capfd):
    path = write(tmp_path / "a.jsonl", json_lines(["a" * 15]))
    train(tmp_path / "run", *PACKED, f"data.path={path}", "data.split=[1,1,0]", "train.steps=1")
    assert "its share of the data (data.split) has no record" in capfd.readouterr().err


@pytest.mark.fast
def test_what_cant_be_packed_is_refused(tmp_path):
    raw = write(tmp_path / "train.bin", np.arange(99, dtype="<u2").tobytes())
    long = f"data.path={write(tmp_path / 'a.txt', 'a' * 99)}", "data.long_records=drop"
    for keys, said in (
        ([f"data.path={raw}"], "holds bare token ids"),
        (["model=t5"], "needs a decoder-only model"),
        (long, "no record to learn from: 1 of 1 records are longer"),
    ):
        with pytest.raises(InputError, match=said):
            datasets_of(tiny_config(*PACKED, *keys))


def test_the_loss_is_that_of_transformers_over_one_record_at_a_time(chat_model, tmp_path):
    chats, model = random_chats(30), theirs.load(chat_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    total, count = 0, 0
    for chat in chats:
        ids = torch.tensor([their_ids(tokenizer, chat)])
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(chat), 2):
            start = len(their_ids(tokenizer, chat[:turn], add_generation_prompt=True))
            stop = len(their_ids(tokenizer, chat[: turn + 1])) - 1  # less the last newline
            labels[0, start:stop] = ids[0, start:stop]
        count += (learned := int((labels >= 0).sum()))
        total += model(ids, labels=labels).loss.item() * learned
    data = f"data.path={write_chats(tmp_path / 'a.jsonl', chats)}", "data.split=[0,1,0]"
    keys = f"model.pretrained={chat_model}", "eval.batches=null", f"eval.out={tmp_path}/out"
    assert main(["task=eval", *data, *keys]) == 0
    result = json.loads((tmp_path / "out").read_text())
    assert result["tokens"] == count
    assert result["loss"] == pytest.approx(total / count, abs=1e-5)


def test_padding_adds_nothing_to_the_loss_the_gradient_or_the_experts_balance(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(["fifteen letters"]))
    keys = *PACKED, f"data.path={path}", "model=llama", "model.moe.experts=4", "train.steps=2"
    full, padded = (train(tmp_path / f"{n}", *keys, f"data.seq_len={n}") for n in (16, 40))
    assert full[0]["moe/balance_loss"] > 0
    assert_same_run(*([row | {"tokens": 0, "flops": 0} for row in rows] for rows in (padded, full)))


def test_a_run_on_conversations_resumes_on_another_layout(chat_model, tmp_path, capfd):
    path = write_chats(tmp_path / "a.jsonl", random_chats(80))
    keys = f"model.pretrained={chat_model}", f"data.path={path}", "data.split=[9,1,0]"
    keys += "train.steps=4", "train.global_batch=4", "eval.every=2", "device=cpu"
    assert main([*keys, f"run_dir={tmp_path}/whole"]) == 0
    config = yaml.safe_load((tmp_path / "whole/config.yaml").read_text())
    assert config["data"]["packing"] == "records"
    keys += (f"run_dir={tmp_path}/parts",)
    assert main([*keys, "train.stop_at=2"]) == 0
    assert "data.packing=stream was data.packing=records" in refusal(
        capfd, *keys, "data.packing=stream"
    )
    assert main([*keys, "parallel.dp=2", "parallel.pp=2"]) == 0
    assert_same_run(metrics(tmp_path / "parts"), metrics(tmp_path / "whole"))


def test_samples_shows_the_records_and_what_is_learned(chat_model, tmp_path, capfd):
    path = write_chats(tmp_path / "a.jsonl", [turns("is it", "yes", "red", "no")])
    keys = f"model.pretrained={chat_model}", f"data.path={path}", "train.global_batch=1"
    assert main(["task=samples", *keys]) == 0
    text, learned = capfd.readouterr().out.split("--- learns ---\n")
    assert "<|head|>user\nis it<|eot|>" in text and "tokens of padding" in text
    assert learned.startswith("yes<|eot|>\nno<|eot|>\n===")
