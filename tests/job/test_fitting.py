"""Completions are learned with their prompts, in samples that are long enough for them."""

import json

import pytest
import yaml

from runner.__main__ import main
from tests.support import metrics, refusal, tiny_config
from tests.support.corpora import EOD, datasets_of, json_lines, write

pytestmark = pytest.mark.usefixtures("cache")

MODEL = "model.layers=1", "model.hidden=16", "model.heads=2", "train.global_batch=2", "device=cpu"


def pairs(path, lengths):
    """Records of these many tokens."""
    rows = ({"prompt": "why?", "completion": "x" * (length - 5)} for length in lengths)
    return f"data.path={write(path, json_lines(rows))}"


def train(run_dir, *keys):
    """The `data` section that the run records."""
    assert main([*MODEL, "train.steps=2", f"run_dir={run_dir}", *keys]) == 0
    return yaml.safe_load((run_dir / "config.yaml").read_text())["data"]


def scores(tmp_path, *keys):
    assert main(["task=eval", "device=cpu", f"eval.out={tmp_path}/out.json", *keys]) == 0
    return json.loads((tmp_path / "out.json").read_text())


@pytest.mark.fast
def test_each_completion_is_in_a_sample_with_its_prompt(tmp_path):
    keys = pairs(tmp_path / "a.jsonl", range(6, 17)), "data.split=[0,1,0]"
    samples, found = datasets_of(tiny_config(*keys)).valid, []
    for sample in (samples[index] for index in range(len(samples))):
        for number in set(sample["documents"][sample["labels"] >= 0]):
            found.append(sample["tokens"][sample["documents"] == number].tolist())
    assert sorted(found, key=len) == [[*b"why?", *b"x" * n, EOD] for n in range(1, 12)]


@pytest.mark.parametrize(
    ("positions", "longest", "seq_len"), [("null", 100, 128), (512, 300, 384), (320, 300, 320)]
)
def test_the_length_grows_to_fit_the_records(tmp_path, capfd, positions, longest, seq_len):
    data = pairs(tmp_path / "a.jsonl", [20, longest] * 5)
    recorded = train(tmp_path / "run", data, f"model.max_positions={positions}")
    assert (recorded["packing"], recorded["seq_len"]) == ("records", seq_len)
    assert "are longer" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("lengths", "seq_len"),
    [([100] * 199 + [400], 128), ([200] * 199 + [900], 256), ([100] * 199 + [250], 256)],
)
def test_a_rare_long_record_gets_one_more_multiple_at_most(tmp_path, capfd, lengths, seq_len):
    assert train(tmp_path / "run", pairs(tmp_path / "a.jsonl", lengths))["seq_len"] == seq_len
    assert ("1 of 200 records are longer" in capfd.readouterr().err) == (max(lengths) > seq_len)


@pytest.mark.parametrize(
    ("lengths", "key", "said"),
    [
        ([300] * 9, "model.max_positions=256", "has 256 positions"),
        ([300] * 9, "data.seq_len=128", "data.seq_len=300"),
        ([129] * 9, "data.seq_len=128", "9 of 9 records"),  # few tokens, but each end
        ([20] * 99 + [900], "data.seq_len=128", "1 of 100 records"),
    ],
)
def test_a_large_loss_is_refused(tmp_path, capfd, lengths, key, said):
    message = refusal(capfd, "task=samples", pairs(tmp_path / "a.jsonl", lengths), key)
    assert said in message and "data.long_records=truncate" in message


def test_a_small_loss_is_counted(tmp_path, capfd):
    data = pairs(tmp_path / "a.jsonl", [20] * 99 + [140])
    assert main(["task=samples", data, "data.seq_len=128"]) == 0
    assert "1 of 100 records are longer" in capfd.readouterr().err


def test_a_run_keeps_the_loss_that_it_accepted_for_its_own_data_alone(tmp_path, capfd):
    data, run = pairs(tmp_path / "a.jsonl", [20, 300] * 9), tmp_path / "run"
    keys = data, "data.split=[1,1,0]", "data.seq_len=32", "model.max_positions=64"
    train(run, *keys, "data.long_records=truncate", "train.stop_at=1")
    assert train(run, *keys)["seq_len"] == 32 and len(metrics(run)) == 2
    assert scores(tmp_path, f"checkpoint.load={run}")["loss"] == pytest.approx(
        metrics(run)[-1]["valid/loss"]
    )
    other = pairs(tmp_path / "b.jsonl", [200] * 9)
    assert "are longer" in refusal(capfd, "task=eval", f"checkpoint.load={run}", other)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("data.isolate_documents=false", "data.isolate_documents=false needs data.packing=stream"),
        ("data.isolate_documents=true data.reset_positions=false", "data.reset_positions=false"),
        ("data.packing=stream data.long_records=drop", "it needs data.packing=records"),
    ],
)
def test_a_key_that_the_packing_overrules_is_refused(tmp_path, capfd, keys, said):
    data = pairs(tmp_path / "a.jsonl", [20] * 30)
    assert said in refusal(capfd, "task=samples", data, *keys.split())


def test_held_out_completions_are_cut_into_windows_only_if_asked_for(tmp_path, capfd):
    valid = pairs(tmp_path / "a.jsonl", [20] * 30).replace("data.path", "data.valid.pairs")
    keys = f"data.path={write(tmp_path / 'a.txt', 'abc ' * 200)}", "data.seq_len=16", valid
    assert "without their prompts" in refusal(capfd, "task=samples", *keys)
    train(tmp_path / "run", *keys, "data.packing=stream", "train.stop_at=1")
    assert train(tmp_path / "run", *keys)["packing"] == "stream"


def test_a_run_on_text_scores_all_of_another_file(tmp_path):
    text = write(tmp_path / "a.txt", "abc " * 200)
    train(tmp_path / "run", f"data.path={text}", "data.seq_len=16", "model.max_positions=512")
    load = f"checkpoint.load={tmp_path}/run"
    other = f"data.path={write(tmp_path / 'b.jsonl', json_lines(['x' * 400 + 'tail of 11.']))}"
    assert scores(tmp_path, load, other)["tokens"] == 411
    short = f"data.path={write(tmp_path / 'c.jsonl', json_lines(['a padded one']))}"
    exact = scores(tmp_path, load, short, "data.seq_len=12", "data.split=[0,1,0]")
    assert scores(tmp_path, load, short)["loss"] == pytest.approx(exact["loss"], rel=1e-6)
    chats = pairs(tmp_path / "d.jsonl", [40] * 3)
    alone = scores(tmp_path, load, chats, "data.packing=records", "data.seq_len=40")
    assert scores(tmp_path, load, chats)["loss"] == pytest.approx(alone["loss"], rel=1e-6)
    assert alone["tokens"] == 3 * 36
