"""Resuming, verifying, replaying and refusing under `train.exact`."""

import weakref

import pytest
import torch
from torch._dynamo.utils import counters

from runner.__main__ import main
from runner.assembly import get_model
from runner.train.trainer import Trainer
from tests.support import USER_CODE, metrics, on_ranks, refusal, tiny, tiny_config, train
from tests.support.steps import uneven_samples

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


@pytest.mark.parametrize(
    "model",
    ["train.exact_max_tp=1", "model=llama precision=bf16 optim.name=muon train.recompute=true"],
)
def test_the_number_of_threads_changes_nothing(model, tmp_path):
    """The tensors are large enough for threads, and no size divides by their number."""
    wide = ("model.hidden=200", "model.ffn_hidden=1030", "model.layers=1", "data.seq_len=257")
    run = (*RUN, *wide, *model.split(), "train.steps=2", "train.micro_batch=2", "eval.every=null")
    threads = torch.get_num_threads()
    one, three = (train(tmp_path / n, *run, f"launcher.threads={n}") for n in ("1", "3"))
    torch.set_num_threads(threads)
    assert one == three


def test_compiled_kernels_run_and_change_no_bit(tmp_path):
    run = (*RUN, "precision=bf16", "model.dropout=0.1", "train.exact_max_tp=2", "train.steps=2")
    expected = train(tmp_path / "eager", *run)
    counters.clear()
    assert train(tmp_path / "compiled", *run, "train.compile=true") == expected
    assert counters["stats"]["unique_graphs"] >= 3 and not counters["graph_break"]


def inputs_alive_at_the_head(mesh, config):
    """How many of the blocks' norms and MLPs still have their input's memory, after forward."""
    trainer, storages, alive = Trainer(config, model := get_model(config, mesh)), [], []
    _, *blocks, head = model.layers().values()
    for module in (m for b in blocks for m in (b.attention_norm, b.mlp_norm, b.mlp)):
        module.register_forward_pre_hook(
            lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage()))
        )
    head.register_forward_pre_hook(lambda *_: alive.append(sum(bool(s()) for s in storages)))
    trainer.backward(uneven_samples(257))
    return alive[0]


@pytest.mark.parametrize(("recompute", "without"), [("false", 12), ("true", 4)])
def test_sequence_parallelism_frees_what_all_tp_ranks_would_keep(recompute, without):
    run = ("train.exact=true", "parallel.tp=2", f"train.recompute={recompute}")
    for sp, expected in (("false", without), ("true", 0)):
        config = tiny_config(*run, f"parallel.sequence_parallel={sp}")
        assert on_ranks(inputs_alive_at_the_head, config) == [expected] * 2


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
        ("parallel.cp=2", "parallel.cp=2: each matmul"),
        ("ddp=local ddp.reduce_dtype=bf16", "64-bit integers"),
        ("parallel.tp=4 train.exact_max_tp=2", "must divide train.exact_max_tp=2"),
        ("train.exact_max_tp=3", "4 key-value heads"),
        ("train.global_batch=16 parallel.dp=8", "try train.micro_batch=2, or parallel.dp=4"),
        (f"model.mlp={OWN}:SummingMlp", "blocks.0 calls mean"),
        (f"model.mlp={OWN}:FunctionMlp", "an autograd function"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_reason(settings, words, tmp_path, capfd):
    assert words in refusal(capfd, *tiny(f"run_dir={tmp_path}", *RUN, *settings.split()))
