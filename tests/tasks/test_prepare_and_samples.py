"""The data keys, `task=prepare` and `task=samples`, as a user meets them."""

import re
import shlex

import pytest

from runner import api
from runner.__main__ import main
from runner.data import iterators
from runner.data.preprocessing.builtin import builtin_documents
from tests.support import assert_same_run, refusal, tiny, train
from tests.support.corpora import json_lines, write, write_indexed

pytestmark = pytest.mark.usefixtures("cache")

PROVIDER = """
import numpy as np

def count_up(config, tokenizer, counts):
    print("asked for", *counts)
    samples = [{"tokens": np.arange(16) + i, "labels": np.arange(1, 17) + i} for i in range(9)]
    return samples, samples[:2], None

def too_high(config, tokenizer, counts):
    return [{"tokens": [257], "labels": [0]}], None, None
"""


@pytest.fixture
def book(tmp_path):
    return write(tmp_path / "my book.txt", " ".join(f"word{i}" for i in range(90)))


def output(capfd, *arguments):
    capfd.readouterr()
    assert main(arguments) == 0
    return capfd.readouterr().out


def test_a_small_text_trains_with_the_default_split(tmp_path, book, capfd):
    rows = train(tmp_path / "run", f"data.path={book}", "data.tokenizer=char")
    out, err = capfd.readouterr()
    assert out.count("epochs") == 1 and "the run takes 1.95 epochs" in out  # 72 samples of 37
    assert "valid/loss" in rows[-1] and "test/loss" not in rows[-1]
    assert "there will be no test loss" in err


def test_a_run_resumes_from_the_prefix_prepared_of_its_text(tmp_path, book, capfd):
    expected = train(tmp_path / "unbroken", f"data.path={book}")
    train(tmp_path / "run", f"data.path={book}", "train.stop_at=2")
    said = output(capfd, "task=prepare", f"data.path={book}", f"prepare.out={tmp_path}/out/book")
    assert "621 tokens in 1 document" in said
    assert train(tmp_path / "run", f"data.path={tmp_path}/out/book") == expected


def test_fine_tuning_data_with_isolated_documents_is_the_same_on_any_layout(tmp_path, book):
    records = [{"q": f"{i}*2=", "a": str(2 * i)} for i in range(300)]
    keys = [f"data.path={write(tmp_path / 'sums.jsonl', json_lines(records))}", "train.steps=3"]
    keys += ["data.prompt_field=q", "data.completion_field=a"]
    keys += [f"data.valid.prose={book}", "data.isolate_documents=true"]
    expected = train(tmp_path / "one", *keys)
    assert expected[-1]["valid/prose/loss"] != expected[-1]["valid/loss"]
    assert_same_run(train(tmp_path / "four", *keys, "parallel.pp=2", "parallel.dp=2"), expected)
    opened = train(tmp_path / "open", *keys[:-1], "data.packing=stream")
    assert opened[0]["train/loss"] != expected[0]["train/loss"]
    # The book is scored as it would be on its own, and not as one truncated record.
    alone = [f"checkpoint.load={tmp_path / 'one'}", f"data.path={book}", "data.packing=stream"]
    alone += ["data.split=[0,1,0]", "eval.batches=1"]
    [found] = api.run(["task=eval", *alone]).metrics
    assert expected[-1]["valid/prose/loss"] == pytest.approx(found["valid/loss"], rel=1e-6)


def test_samples_shows_what_a_step_saw_and_its_skip_range_removes_just_that(
    tmp_path, book, capfd, monkeypatch
):
    seen, collate = {}, iterators.collate

    def noting(dataset, indices):
        batch = collate(dataset, indices)
        if isinstance(indices, list):  # held-out samples come as ranges
            seen.update(zip(indices, batch["tokens"].tolist(), strict=True))
        return batch

    monkeypatch.setattr(iterators, "collate", noting)
    keys = f"data.path={book}", "data.skip=[1,3]", "seed=5"
    train(tmp_path / "run", *keys, "train.stop_at=2")
    train(tmp_path / "run", *keys, "train.global_batch=4", "train.stop_at=4")

    def shown(step, *more):
        text = output(
            capfd, "task=samples", f"run_dir={tmp_path}/run", f"samples.step={step}", *more
        )
        samples = {int(n): t for n, t in re.findall(r"=== sample (\d+) ===\n(.*)", text)}
        return samples, shlex.split(text.splitlines()[-1])[0]

    for step, numbers in {2: range(14, 26), 4: range(30, 34), 9: range(50, 54)}.items():
        samples, skip = shown(step)
        assert list(samples) == list(numbers)
        assert all(samples[n][:16] == bytes(seen[n]).decode() for n in numbers if step < 9)
        assert skip == f"data.skip=[[1,3],[{numbers.start},{numbers.stop}]]"
    assert list(shown(9, skip)[0].items()) == list(shown(10)[0].items())


def test_samples_shows_control_characters_prompts_and_strange_ids_as_text(tmp_path, capfd):
    keys = "task=samples", "data.seq_len=8", "train.global_batch=1", "data.split=[1,0,0]"
    path = write(tmp_path / "a.jsonl", json_lines([{"prompt": "\x1b[2J?", "completion": "yes"}]))
    text = output(capfd, *keys, f"data.path={path}", "data.packing=stream")
    assert "\\x1b[2J?yes\n--- learns ---\nyes<|endoftext|>" in text
    prefix = write_indexed(tmp_path / "b", [[[*b"abcdefg", 300, 256]]])
    assert "abcdefg<300>" in output(capfd, *keys, f"data.path={prefix}", "model.vocab_size=301")


def test_a_provider_is_given_the_counts_and_its_ids_are_checked(tmp_path, capfd):
    file = write(tmp_path / "mine.py", PROVIDER)
    rows = train(tmp_path / "run", f"data.provider={file}:count_up")
    assert "asked for 72 12 12" in capfd.readouterr().out
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] and "test/loss" not in rows[-1]
    arguments = tiny(f"run_dir={tmp_path}/other", f"data.provider={file}:too_high")
    assert "sample 0 holds the token id 257" in refusal(capfd, *arguments)


def test_prepare_fills_the_cache_for_the_tokenizer_of_a_checkpoint(tmp_path, book, capfd):
    train(tmp_path / "base", f"data.path={book}", "data.tokenizer=char", "train.steps=1")
    keys = f"checkpoint.load={tmp_path}/base", f"data.cache_dir={tmp_path}/cache"
    keys += (f"data.path={write(tmp_path / 'more.txt', builtin_documents()[0])}",)
    assert main(["task=prepare", *keys]) == 0
    out, err = capfd.readouterr()
    assert "more.txt" in out and "that the tokenizer lacks" in err
    assert "tokenizing" not in output(capfd, *tiny(f"run_dir={tmp_path}/run", *keys))


def test_all_mistakes_in_the_keys_are_reported_at_once(tmp_path, book, capfd):
    write(tmp_path / "theirs.bin", "precious")
    message = refusal(
        capfd,
        *("task=prepare", f"data.path={tmp_path}/my boook.txt", "data.weights=[1,2]"),
        *("data.skip=[[5,5]]", "data.valid.wiki=nowhere/*.txt", f"prepare.out={tmp_path}/theirs"),
    )
    assert f"did you mean {book}?" in message
    for words in ("one weight for each", "[5,5] is empty", "data.valid.wiki", "another tool wrote"):
        assert words in message


def test_tokens_of_another_tokenizer_or_beside_their_text_are_refused(tmp_path, book, capfd):
    keys = "task=prepare", f"prepare.out={tmp_path}/book", "data.tokenizer=char"
    assert main([*keys, f"data.path={book}"]) == 0
    message = refusal(capfd, "task=samples", f"data.path={tmp_path}/book")
    assert "was prepared with data.tokenizer=char" in message
    assert "both documents" in refusal(capfd, *keys, f"data.path={tmp_path}")
    assert "tokenized already" in refusal(capfd, *keys, f"data.path={tmp_path}/book")


def test_samples_knows_the_first_step_of_a_branch(tmp_path, book, capfd):
    train(tmp_path / "run", f"data.path={book}", "train.stop_at=2")
    keys = f"checkpoint.branch={tmp_path}/run", "train.global_batch=4", "data.skip=[24,26]"
    train(tmp_path / "branch", *keys, "train.stop_at=3")
    text = output(capfd, "task=samples", f"run_dir={tmp_path}/branch", "samples.step=3")
    assert re.findall(r"=== sample (\d+)", text) == ["26", "27", "28", "29"]
