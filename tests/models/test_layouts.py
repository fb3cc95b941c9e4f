"""Every family gives the same run on any layout, and its checkpoints continue on any other."""

import functools

import pytest
import torch

from runner.__main__ import main
from tests.support import assert_same_run, last_checkpoint, saved_tensors, tiny, train

RUN = "train.steps=20 model.dropout=0.1 train.micro_batch=3 eval.every=10 ema.decay=0.9"
FAMILIES = {
    "llama": "model=llama model.layers=2 model.kv_heads=2 model.rope.factor=8",
    "t5": "model=t5 model.layers=2 model.decoder_layers=3",
    "moe": "model.layers=2 model.moe.experts=4 model.ffn_hidden=24",
}


def run(folder, family, layout=""):
    return train(folder, *f"{RUN} {FAMILIES[family]} {layout}".split())


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return functools.cache(lambda family: run(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        (
            "llama",
            "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true",
            "parallel.dp=2 ddp=fsdp train.recompute=true",
        ),
        (
            "t5",
            "parallel.pp=3 parallel.split_rank=1",
            "parallel.pp=3 parallel.split_rank=2 train.micro_batch=6",
        ),
        (
            "t5",
            "parallel.tp=2 parallel.sequence_parallel=true",
            "parallel.pp=2 parallel.virtual_stages=2 parallel.dp=2 ddp=fsdp",
        ),
        (
            "moe",
            "parallel.dp=4 parallel.ep=2 optim.zero=true",
            "parallel.pp=2 parallel.dp=2 ddp=local train.micro_batch=6",
        ),
        (
            "moe",
            "parallel.tp=2 parallel.sequence_parallel=true train.recompute=true",
            "parallel.dp=2 parallel.ep=2 ddp=fsdp",
        ),
    ],
)
def test_ten_steps_on_each_of_two_layouts_match_one_process(
    family, first, second, one_process, tmp_path
):
    run(tmp_path, family, f"{first} train.stop_at=10")
    assert_same_run(run(tmp_path, family, second), one_process(family))


def test_experts_are_saved_by_their_ranks_and_reshard_bit_for_bit(tmp_path):
    run(tmp_path / "run", "moe", "parallel.dp=2 parallel.ep=2 train.steps=2")
    saved = last_checkpoint(tmp_path / "run")
    assert (saved / "mp_rank_00_dp_rank_0001").is_dir()
    release = ["task=export", "export.format=release", f"export.out={tmp_path / 'out'}"]
    layout = ["parallel.dp=4", "parallel.ep=4"]
    assert main([*release, f"checkpoint.load={saved}", *layout]) == 0
    before, after = saved_tensors(saved), saved_tensors(tmp_path / "out/release")
    assert after["model/blocks.0.mlp.up.weight"].shape == (4, 24, 32)
    assert all(torch.equal(tensor, before[key]) for key, tensor in after.items())


def test_a_resume_with_attention_dropout_repeats_bit_for_bit(tmp_path):
    layout = "parallel.tp=2 model.attention_dropout=0.2 train.steps=4"
    run(tmp_path / "parts", "t5", f"{layout} train.stop_at=2")
    assert run(tmp_path / "parts", "t5", layout) == run(tmp_path / "whole", "t5", layout)


@pytest.mark.parametrize(
    "command",
    [
        "model=t5 model.layers=2 parallel.tp=2 parallel.pp=2 precision=bf16",
        "model=llama model.layers=2 parallel.tp=2 precision=fp16 model.attention_dropout=0.1",
    ],
)
def test_half_precision_verifies(command, tmp_path):
    assert main(tiny("task=verify", f"run_dir={tmp_path}/run", *command.split())) == 0
