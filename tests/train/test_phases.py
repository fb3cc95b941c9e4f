"""Lengths, phases and the schedule's unit, from the command line."""

import math
import re

import pytest

from runner.__main__ import main
from runner.checkpoint.manifest import Manifest
from tests.support import (
    assert_same_run,
    last_checkpoint,
    refusal,
    saved_tensors,
    tiny,
    train,
)
from tests.support.corpora import json_lines, write, write_indexed

LONGER = "data.phases=[{at:0.5,seq_len:32,global_batch:4}]"
LINEAR = "schedule.name=linear", "optim.lr=0.01", "schedule.min_lr=0", "model.layers=1"
PROVIDERS = """
def fixed(config, tokenizer, counts):
    return [{"tokens": [1, 2, 3], "labels": [2, 3, 4]}] * 30, None, None

def endless(config, tokenizer, counts):
    return [{"tokens": [1, 2, 3], "labels": [2, 3, 4]}] * counts.train, None, None
"""


def column(rows, key):
    return [row[key] for row in rows]


@pytest.fixture
def blend(tmp_path):
    """Two sources of distinct tokens."""
    a, b = (write_indexed(tmp_path / f"{n}", [[list(range(n, n + 1200))]]) for n in (300, 1500))
    return f"data.path=[{a},{b}]", "data.split=[5,1,0]", "model.vocab_size=2700"


def test_a_run_ends_with_the_first_step_that_reaches_its_length(tmp_path, blend, capfd):
    def run(name, *keys):
        return train(tmp_path / name, "model.layers=1", "train.steps=null", *keys)

    assert column(run("tokens", "train.tokens=385"), "tokens") == [192, 384, 576]
    # The training share has 2,000 tokens, or 124 samples.
    assert run("epochs", *blend, "train.epochs=0.3")[-1]["samples"] == 48
    assert run("phases", *blend, "train.epochs=0.3", LONGER)[-1]["tokens"] == 2 * 192 + 2 * 128
    rows = run("ratio", "train.tokens_per_parameter=0.03", "train.freeze=embedding.*")
    tensors = saved_tensors(last_checkpoint(tmp_path / "ratio"))
    parameters = sum(t.numel() for name, t in tensors.items() if name.startswith("model/"))
    assert len(rows) == math.ceil(0.03 * parameters / 192)

    run("stopped", *blend, "train.epochs=0.3", "train.stop_at=2")
    assert run("stopped", *blend, "train.epochs=0.3") == run("epochs", *blend, "train.epochs=0.3")


def test_an_epoch_of_packed_records_counts_their_samples(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines(f"{n:06}" for n in range(48)))  # two a sample
    keys = f"data.path={path}", "data.packing=records", "data.split=[1,0,0]", "model.layers=1"
    rows = train(tmp_path / "run", *keys, "train.steps=null", "train.epochs=1.5")
    assert column(rows, "samples") == [12, 24, 36]


def test_a_provider_has_epochs_if_its_size_is_its_own(tmp_path, capfd):
    file = write(tmp_path / "own.py", PROVIDERS)
    keys = "model.layers=1", "train.steps=null", f"data.provider={file}:fixed"
    rows = train(tmp_path / "run", *keys, *LINEAR, "train.epochs=2")
    assert column(rows, "train/lr") == pytest.approx([0.005, 0.01, 0.02 / 3, 0.01 / 3, 0])
    keys += (f"run_dir={tmp_path}/refused",)
    assert "gives others" in refusal(capfd, *tiny(*keys, "train.tokens=500"))
    endless = f"data.provider={file}:endless", "train.epochs=2"
    assert "has no epochs" in refusal(capfd, *tiny(*keys, *endless))


def test_the_schedule_counts_tokens_unless_the_run_is_older(tmp_path):
    keys = *LINEAR, "train.steps=null", "train.tokens=1152", "model.max_positions=32"

    def expected(counts, end):
        return pytest.approx(
            [0.01 * min(n / counts[1], (end - n) / (end - counts[1])) for n in counts]
        )

    rows = train(tmp_path / "phases", *keys, "data.phases=[{at:0.5,seq_len:8}]")
    assert column(rows, "tokens") == [192, 384, *range(576, 1153, 96)]
    assert column(rows, "train/lr") == expected(column(rows, "tokens"), 1152)
    resumed = "data.seq_len=8", "checkpoint.allow_data_change=true"
    train(tmp_path / "new", *keys, "train.stop_at=3")
    assert column(train(tmp_path / "new", *keys, *resumed), "train/lr") == column(rows, "train/lr")

    keys = *LINEAR, "model.max_positions=32"
    train(tmp_path / "old", *keys, "train.stop_at=3")
    manifest = Manifest.read(folder := last_checkpoint(tmp_path / "old"))
    del manifest.config["schedule.unit"], manifest.state["horizon"]["seq_len"]
    for counter in ("nominal_tokens", "phase", "flops"):
        del manifest.state["progress"][counter]
    manifest.write(folder)
    train(tmp_path / "old", *keys, *resumed, "train.stop_at=4")
    rows = train(tmp_path / "old", *keys, *resumed)
    assert column(rows, "train/lr") == expected(column(rows, "samples"), 72)
    assert column(rows, "flops") == sorted(column(rows, "flops"))


def test_at_one_sequence_length_both_units_give_the_same_bits(tmp_path):
    keys = "model.layers=1", "data.seq_len=13", "schedule.name=wsd", "schedule.decay_share=0.37"
    keys += "train.steps=8", "schedule.warmup_steps=3", "optim.lr=0.0007"
    in_samples = train(tmp_path / "samples", *keys, "schedule.unit=samples")
    assert train(tmp_path / "tokens", *keys) == in_samples


def test_phases_resume_on_any_layout_and_are_verified_and_shown(tmp_path, blend, capfd):
    phases = "data.phases=[{at:0.25,seq_len:32,global_batch:4},{at:0.75,weights:[0,1]}]"
    keys = *blend, phases, "train.steps=8", "model.layers=2", "model.dropout=0.1", "eval.every=2"
    expected = train(tmp_path / "one", *keys)
    assert column(expected, "samples") == [12, 24, *range(28, 49, 4)]

    def flops(tokens, seq_len):  # PaLM's formula
        block = 12 * 32**2 + 13 * 32 + 2 * seq_len * 32
        return 6 * tokens * (2 * block + 2700 * 32 + 2 * 32)

    assert expected[-1]["flops"] == flops(2 * 192, 16) + flops(6 * 128, 32)

    run, split = tmp_path / "run", ("parallel.pp=2", "parallel.dp=2", "optim.zero=true")
    train(run, *keys, *split, "train.stop_at=3")
    assert "data.phases=[] was" in refusal(capfd, *tiny(f"run_dir={run}", *keys, "data.phases=[]"))
    train(run, *keys, "train.stop_at=6")
    assert_same_run(train(run, *keys, "parallel.tp=2", "parallel.sequence_parallel=true"), expected)

    capfd.readouterr()
    assert main(["task=samples", f"run_dir={run}", "samples.step=7"]) == 0
    samples = re.findall(r"=== sample (\d+) ===\n<(\d+)>(.*)", capfd.readouterr().out)
    assert [(int(n), int(first) >= 1500, rest.count("<")) for n, first, rest in samples] == [
        (number, True, 32) for number in range(40, 44)
    ]
    assert main(tiny(*keys, "task=verify", "verify.steps=1", "parallel.pp=2")) == 0
    assert "in 3 steps" in capfd.readouterr().out


def test_validation_is_the_same_in_every_phase(tmp_path):
    rows = train(tmp_path, "model.layers=1", LONGER, "optim.lr=1e-30", "eval.every=1")
    assert column(rows, "valid/loss") == pytest.approx([rows[0]["valid/loss"]] * 6, rel=1e-6)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (f"{LONGER} model.max_positions=16", "phase at 0.5, data.seq_len=32 is more than"),
        (f"{LONGER} parallel.dp=5", "phase at 0.5, train.global_batch=4 has too few samples"),
        (
            "data.phases=[{at:0.5,seq_len:9}] parallel.tp=2 parallel.sequence_parallel=true",
            "phase at 0.5, parallel.sequence_parallel splits data.seq_len=9",
        ),
        ("data.phases=[{at:0.5,seq_len:8},{at:0.2,seq_len:4}]", "list them in order"),
        ("data.phases=[{at:0.9,seq_len:8}]", "has no step in a run of 6 steps"),
        ("data.phases=[{at:0.5,seq_len:60000000}]", "shorter than one sample"),
        ("data.phases=[{at:0.5,global_batch:1e12}]", "is above the limit"),
        ("data.phases=[{at:0.5,seq_len:8}] data.packing=records", "can't change seq_len"),
        ("data.phases=[{at:0.5,weights:[1,2]}]", "need several paths"),
        ("data.phases=[{at:80,seq_len:8}]", "at: it should be less than 1"),
        ("data.phases=[{at:0.5,lr:8}]", "lr is not a key of an entry"),
        ("data.phases=[{seq_len:8}]", "at is missing"),
        ("data.phases=[{at:0.5}]", "should set weights, seq_len or global_batch"),
        ("train.epochs=1", "train.steps and train.epochs both give the length"),
    ],
)
def test_every_phase_is_checked_before_training(tmp_path, capfd, keys, cause):
    assert cause in refusal(capfd, *tiny(f"run_dir={tmp_path}/run", *keys.split()))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_plan_has_the_memory_of_the_longest_phase_and_fits_every_batch(capfd):
    def plan(*keys):
        held = "parallel.pp=1", "train.micro_batch=1", "model.max_positions=512", "plan.top=99"
        assert main(tiny("task=plan", "plan.devices=4", "train.recompute=false", *held, *keys)) == 0
        rows = (line.split() for line in capfd.readouterr().out.splitlines())
        return sorted(row[1:11] for row in rows if len(row) > 11 and re.fullmatch(r"\d+\.", row[0]))

    longest = plan("data.seq_len=512", "train.global_batch=2")
    assert longest and plan("data.phases=[{at:0.5,seq_len:512,global_batch:2}]") == longest
