"""Packed conversations train on GPUs as on the CPU."""

import pytest

from tests.support import assert_same_run, metrics, tiny, train
from tests.support.chats import random_chats, save_tokenizer, write_chats

pytestmark = pytest.mark.gpu


def test_packed_conversations(machine, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "gemma")
    path = write_chats(tmp_path / "chats.jsonl", random_chats(60))
    keys = (
        f"data.path={path}",
        f"data.tokenizer={tokenizer}",
        "data.seq_len=64",
        "data.split=[9,1,0]",
    )
    keys += "model=llama", "model.layers=2", "model.moe.experts=4", "train.steps=3"
    layout = "parallel.tp=2", "parallel.sequence_parallel=true", "device=cuda"
    keys += ("precision=fp32",)
    status, output = machine.run(*tiny(*keys, *layout, f"run_dir={tmp_path}/gpu"))
    assert status == 0, output
    assert_same_run(metrics(tmp_path / "gpu"), train(tmp_path / "cpu", *keys))
