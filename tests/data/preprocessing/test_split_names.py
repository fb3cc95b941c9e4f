"""A folder's validation and test files are evaluated, and never trained on."""

from pathlib import Path

import numpy as np
import pytest

from runner.config.data import DataConfig
from runner.data.preprocessing.corpus import prepare_corpus, prepare_prefix
from runner.data.preprocessing.input_files import splits_by_name
from tests.support import refusal, tiny, tiny_config, train
from tests.support.corpora import byte_ids, datasets_of, json_lines, tokens_of, write

# Each split has a letter of its own, and a whole number of windows of 16 tokens.
TEXTS = {"train": ["a" * 320], "validation": ["b" * 48], "test": ["c" * 32]}


@pytest.fixture
def splits(tmp_path):
    for name, texts in TEXTS.items():
        write(tmp_path / "test" / f"{name}.jsonl", json_lines(texts))  # its own name says nothing
    return tmp_path / "test"


def read(*keys):
    """The inputs of the training, validation and test samples, as text."""
    datasets = datasets_of(tiny_config(*keys))
    sizes = datasets.epoch_size, len(datasets.valid or ()), len(datasets.test or ())
    return [
        "".join(chr(token) for index in range(size) for token in part[index]["tokens"])
        for part, size in zip((datasets.train, datasets.valid, datasets.test), sizes, strict=True)
    ]


@pytest.mark.fast
@pytest.mark.parametrize(
    "names",
    [
        "train.bin val.bin:valid",
        "fineweb_train_000001.bin fineweb_val_000000.bin:valid",
        "data/train-00000-of-00002-ab12.parquet data/test-00000-of-00001-cd34.parquet:test",
        "en/c4-train.00000-of-01024.json.gz en/c4-validation.00000-of-00008.json.gz:valid",
        "wiki.train.tokens wiki.valid.tokens:valid wiki.test.tokens:test",
        "train/unit-test.md train/test.txt Dev/0.md:valid test.jsonl.zst:test",
        "trainset.jsonl valset.jsonl:valid testset.jsonl:test",
        "trainData.jsonl testData.jsonl:test",
        "train.txt test_unseen.txt:test",
        "corpus.train corpus.dev:valid",
        "index.md training.md testing.md evaluation.md dev/setup.md",
        "Training.txt Turing_test.txt",
        "train-times.txt dev-notes.txt",
        "ops.jsonl web-dev.jsonl unit-testing.jsonl",
        "ops.jsonl dev.jsonl:? test_data.csv:? validation/0.jsonl:?",
        "a/train.jsonl b/test.jsonl:?",
        "corpus.txt corpus_val.txt:?",
        "the-test-of-time.txt turing-test.txt dev-notes.md contest.txt latest.jsonl",
        "docs.jsonl unit_test_examples.jsonl dev-notes/a.jsonl",
        "train.py test.py test/test_model.py",
        "validation.jsonl:? test.jsonl:?",
        "test-00000-of-00002.parquet test-00001-of-00002.parquet",
    ],
)
def test_which_names_say_held_out(names):
    marked = {Path(name): split for name, _, split in (n.partition(":") for n in names.split())}
    held_out, ambiguous = splits_by_name(list(marked))
    assert held_out | dict.fromkeys(ambiguous, "?") == {f: s for f, s in marked.items() if s}


def test_an_ambiguous_name_is_refused_until_a_key_settles_it(tmp_path, capfd):
    write(tmp_path / "ops.jsonl", json_lines(["a"]))
    dev = write(tmp_path / "dev.jsonl", json_lines(["b"]))
    said = refusal(capfd, "task=samples", f"data.path={tmp_path}")
    assert all(part in said for part in (str(dev), "data.valid.NAME", "data.split_by_name=false"))
    assert tokens_of(tmp_path, valid={"dev": str(dev)}) == byte_ids(["a"])
    assert tokens_of(tmp_path, split_by_name=False) == byte_ids(["b", "a"])


@pytest.mark.fast
@pytest.mark.parametrize("glob", ["", "/*.jsonl"])
def test_each_file_is_its_split_whole(splits, glob):
    assert read(f"data.path={splits}{glob}") == [texts[0] for texts in TEXTS.values()]


@pytest.mark.fast
def test_a_share_that_has_no_file_is_cut_from_the_training_files(splits):
    (splits / "test.jsonl").unlink()
    assert read(f"data.path={splits}", "data.split=[8,1,1]") == ["a" * 288, "b" * 48, "a" * 16]


@pytest.mark.fast
def test_a_split_that_is_turned_off_is_neither_read_nor_trained_on(splits):
    write(splits / "test.jsonl", '{"text": null}')
    assert read(f"data.path={splits}", "data.split=[1,0,0]") == ["a" * 320, "", ""]
    assert read(f"data.path={splits}", "data.split=[0,1,0]") == ["", "b" * 48, ""]


@pytest.mark.fast
def test_nanogpts_folder_validates_on_val_bin(tmp_path):
    for name, ids in {"train.bin": b"x" * 65, "val.bin": b"y" * 33}.items():
        write(tmp_path / name, np.array(list(ids), "<u2").tobytes())
    assert read(f"data.path={tmp_path}", "data.split=[9,1,0]") == ["x" * 64, "y" * 32, ""]


@pytest.mark.fast
def test_they_are_trained_on_if_asked_for(splits):
    assert tokens_of(splits / "test.jsonl") == byte_ids(TEXTS["test"])
    assert set(tokens_of(splits, split_by_name=False)) == {*b"abc", 256}


@pytest.mark.fast
def test_a_prepared_prefix_and_a_named_set_take_their_own_split(splits, tmp_path):
    prepare_prefix(DataConfig(path=str(splits)), tmp_path / "out")
    assert tokens_of(tmp_path / "out") == byte_ids(TEXTS["train"])
    corpus = prepare_corpus(DataConfig(path=str(splits), valid={"own": str(splits)}))
    assert corpus.named["own"].summary.tokens == 49


def test_a_resume_refuses_held_out_data_that_has_changed(splits, tmp_path, capfd):
    named = write(tmp_path / "named.txt", "d" * 40)
    keys = f"data.path={splits}", f"data.valid.mine={named}", "model.layers=1", "train.steps=3"
    train(tmp_path / "run", *keys, "train.stop_at=1")
    resume = tiny(f"run_dir={tmp_path}/run", *keys)
    write(named, "e" * 40)
    assert "data.valid.mine" in refusal(capfd, *resume)
    write(named, "d" * 40)
    write(splits / "validation.jsonl", json_lines(["f" * 48]))
    assert "the valid split of data.path" in refusal(capfd, *resume)
    (splits / "validation.jsonl").unlink()
    assert "the valid split of data.path" in refusal(capfd, *resume)
    write(splits / "validation.jsonl", json_lines(TEXTS["validation"]))
    assert {"valid/loss", "valid/mine/loss"} <= train(tmp_path / "run", *keys)[-1].keys()
