"""What `data.valid` or a file's name holds out never reaches training."""

import gzip
import json

import pytest

from runner.config.data import DataConfig
from runner.data.preprocessing import corpus
from runner.data.preprocessing.corpus import prepare_corpus, prepare_prefix
from runner.errors import InputError
from tests.support.corpora import byte_ids, json_lines, tokens_of, write, write_indexed

pytestmark = pytest.mark.fast

HELD_OUT = ["same start", "held out"]
TRAINING = ["same start", "trained on"]


@pytest.mark.parametrize("way", ["path", "glob", "link", "copy", "converted"])
@pytest.mark.parametrize("few_files", [100, 0], ids=["cached alone", "cached in groups"])
def test_a_held_out_file_is_left_out_of_training(tmp_path, console, monkeypatch, way, few_files):
    monkeypatch.setattr(corpus, "FEW_FILES", few_files)
    write(tmp_path / "in" / "a.jsonl", json_lines(TRAINING))
    inside = write(tmp_path / "in" / "b.jsonl", json_lines(HELD_OUT))
    (tmp_path / "link.jsonl").symlink_to(inside)
    as_array = gzip.compress(json.dumps([{"text": text} for text in HELD_OUT]).encode())
    held_out = {
        "path": inside,
        "glob": tmp_path / "*" / "b*",
        "link": tmp_path / "link.jsonl",
        "copy": write(tmp_path / "copy.jsonl", inside.read_bytes()),
        "converted": write(tmp_path / "copy.json.gz", as_array),
    }
    assert tokens_of(tmp_path / "in", valid={"dev": str(held_out[way])}) == byte_ids(TRAINING)
    assert f"leaves out 1 file(s) that data.valid holds out, such as {inside}" in console()


def test_token_files_and_a_prepared_prefix_leave_it_out_too(tmp_path):
    write_indexed(tmp_path / "tokens" / "train", [[byte_ids(TRAINING)]])
    write_indexed(tmp_path / "tokens" / "other", [[byte_ids(HELD_OUT)]])
    valid = {"dev": str(write(tmp_path / "text" / "b.jsonl", json_lines(HELD_OUT)))}
    assert tokens_of(tmp_path / "tokens", valid=valid) == byte_ids(TRAINING)
    write(tmp_path / "text" / "a.jsonl", json_lines(TRAINING))
    prepare_prefix(DataConfig(path=str(tmp_path / "text"), valid=valid), tmp_path / "out")
    assert tokens_of(tmp_path / "out") == byte_ids(TRAINING)


def test_a_path_that_is_all_held_out_is_dropped_unless_it_is_needed(tmp_path):
    a, b = (str(write(tmp_path / f"{name}.txt", name)) for name in "ab")
    (source,) = prepare_corpus(DataConfig(path=[a, b], valid={"dev": b})).sources
    assert source.name == f"data.path={a}"
    for keys in ({"path": b}, {"path": [a, b], "weights": [1, 1]}):
        with pytest.raises(InputError, match="nothing to train on"):
            prepare_corpus(DataConfig(**keys, valid={"dev": b}))


def test_a_table_of_metadata_is_not_part_of_the_corpus(tmp_path):
    write(tmp_path / "in" / "a.jsonl", json_lines(TRAINING))
    write(tmp_path / "in" / "metadata.csv", "file_name,year\na.jsonl,1900\n")
    assert tokens_of(tmp_path / "in") == byte_ids(TRAINING)
