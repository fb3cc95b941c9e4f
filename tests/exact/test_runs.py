"""Resuming, verifying, replaying and refusing under `train.exact`."""

import pytest
import torch

from runner.__main__ import main
from tests.support import USER_CODE, metrics, refusal, tiny, train

OWN = USER_CODE / "exact_layers.py"
RUN = (
    *("train.exact=true", "model.layers=2", "model.hidden=36", "model.head_size=10"),
    *("data.seq_len=13", "optim.lr=3e-2", "train.steps=4", "train.global_batch=4"),
)


def test_a_resume_on_other_layouts_keeps_the_definition_and_the_bits(tmp_path, capfd):
    run = (*RUN[1:], f"model.attention={OWN}:OwnAttention", "ema.decay=0.9")
    definition = ("train.exact=true", "train.exact_max_tp=2", "train.micro_batch=2")
    expected = train(tmp_path / "one", *run, *definition)
    train(tmp_path / "two", *run, *definition, "parallel.tp=2", "train.stop_at=2")
    message = refusal(capfd, *tiny(f"run_dir={tmp_path / 'two'}", *run, "train.micro_batch=1"))
    assert "train.micro_batch=2" in message and "decides the bits" in message
    assert train(tmp_path / "two", *run, "parallel.dp=2", "ddp=fsdp") == expected


def test_a_replay_passes_a_sound_run_and_finds_one_flipped_bit(tmp_path, capfd):
    train(tmp_path / "sound", *RUN)
    assert main(["task=verify", f"checkpoint.branch={tmp_path / 'sound'}", "parallel.pp=2"]) == 0
    assert "All 4 steps match" in "".join(capfd.readouterr())
    faulty = ("parallel.tp=2", f"callbacks=[{OWN}:FlipOneBit]", "checkpoint.every=1")
    train(tmp_path / "faulty", *RUN, *faulty, "checkpoint.keep=null")
    first = min((tmp_path / "faulty" / "checkpoints").glob("iter_*"))
    assert main(["task=verify", f"checkpoint.branch={first}"]) == 1
    assert "step 3 is the first that differs" in capfd.readouterr().err


def test_an_extended_run_replays_and_other_settings_are_not_blamed_on_hardware(tmp_path, capfd):
    run, replay = (*RUN, "train.exact_max_tp=1"), ["task=verify", f"checkpoint.branch={tmp_path}"]
    train(tmp_path, *run, "train.steps=3")
    train(tmp_path, *run)
    assert main(replay) == 0
    assert "All 4 steps match" in "".join(capfd.readouterr())
    assert main([*replay, "optim.lr=1e-2"]) == 1
    message = capfd.readouterr().err
    assert "step 1 is the first that differs: train/lr" in message and "hardware" not in message
    assert "the data has changed" in refusal(capfd, *replay, "data.seed=7")


def test_verify_demands_equal_bits(capfd):
    command = ("task=verify", "parallel.tp=2", "model.attention_dropout=0.1", "verify.steps=2")
    assert main(tiny(*RUN, *command)) == 0
    output = "".join(capfd.readouterr())
    assert "(0 allowed)" in output and "one process, bit for bit" in output


def test_the_number_of_cores_changes_nothing(tmp_path, monkeypatch):
    runs, threads = [], torch.get_num_threads()
    wide = ("model.hidden=200", "model.layers=1", "data.seq_len=100", "train.steps=1")
    for cores in ("1", "5"):
        monkeypatch.setenv("OMP_NUM_THREADS", cores)
        runs.append(train(tmp_path / cores, *RUN, *wide, "train.exact_max_tp=1"))
    torch.set_num_threads(threads)
    assert runs[0] == runs[1]


def test_a_gradient_beyond_the_range_is_skipped_and_named(tmp_path, capfd):
    huge = (f"model.loss={OWN}:huge_loss", "train.steps=2", "diagnostics.every=1")
    assert main(tiny(f"run_dir={tmp_path}", *RUN, *huge)) == 1  # as every step is skipped
    rows = metrics(tmp_path)
    assert rows[0]["layers/head/grad_norm"] is None
    assert [row["train/skipped"] for row in rows] == [True, True]
    assert rows[0]["train/checksum"] == rows[1]["train/checksum"]
    assert "too large for the accumulators" in "".join(capfd.readouterr())


def test_a_plan_offers_only_exact_layouts(capfd):
    plan = ("task=plan", "plan.devices=4", "model.qk_norm=true", "train.exact_max_tp=2")
    assert main(tiny(*RUN, *plan)) == 0
    output = "".join(capfd.readouterr())
    assert "parallel.dp=" in output and "parallel.tp=4" not in output


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("parallel.tp=2 parallel.sequence_parallel=true data.seq_len=16", "a norm's gradient"),
        ("parallel.cp=2", "parallel.cp=2: each matmul"),
        ("model.moe.experts=2 parallel.dp=2 parallel.ep=2", "an expert's matmul"),
        ("train.compile=true", "the compiler chooses"),
        ("ddp=local ddp.reduce_dtype=bf16", "64-bit integers"),
        ("launcher.threads=2", "number of threads"),
        ("launcher.threads=2 device=auto", "number of threads"),
        ("parallel.tp=4 train.exact_max_tp=2", "must divide train.exact_max_tp=2"),
        ("train.exact_max_tp=3", "4 key-value heads"),
        ("train.global_batch=16 parallel.dp=8", "try train.micro_batch=2, or parallel.dp=4"),
        (f"model.mlp={OWN}:SummingMlp", "blocks.0 calls mean"),
        (f"model.mlp={OWN}:FunctionMlp", "an autograd function"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_reason(settings, words, tmp_path, capfd):
    assert words in refusal(capfd, *tiny(f"run_dir={tmp_path}", *RUN, *settings.split()))
