"""`task=plan` as users run it."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from runner.__main__ import main
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from tests.support import refusal, tiny, tiny_config
from tests.support.observing import estimate_of

GPT3 = (
    "model.layers=96 model.hidden=12288 model.heads=96 model.vocab_size=50257 data.seq_len=2048 "
    "model.max_positions=2048 train.global_batch=1536 precision=bf16 device=auto plan.devices=1024"
)

USERS_CODE = """
import torch
from torch import nn
from runner.models.blocks import Embedding, Head
from runner.models.norms import LayerNorm

class Mixer(nn.Linear):
    def forward(self, x, batch):
        return super().forward(x).tanh()

class Peeking(Mixer):
    def forward(self, x, batch):
        return x / x.max().item()

def mixer(config, mesh, middle=Mixer):
    embedding = Embedding(config, mesh)
    head = Head(config, mesh, LayerNorm, embedding)
    return {"embedding": embedding, "middle": middle(config.hidden, config.hidden), "head": head}

def peeking(config, mesh):
    return mixer(config, mesh, Peeking)

def adagrad(groups, config):
    return torch.optim.Adagrad(groups, config.lr)
"""


def plan(capfd, *arguments):
    capfd.readouterr()
    assert main(["task=plan", *arguments]) == 0
    return capfd.readouterr().out


def rows(text):
    """The table's rows, as their cells after the number."""
    return [row.split() for row in re.findall(r"^ *\d+\. +(\d.*)", text, re.M)]


def pastes(text):
    return [line.split() for line in re.findall(r"^ *\d+\. (parallel.*)", text, re.M)]


def test_its_overrides_train_on_the_layout_of_their_row(capfd, tmp_path):
    command = ["+exp=gpt_tp2_pp2", "model.hidden=32", "train.steps=1", f"run_dir={tmp_path / 'r'}"]
    text = plan(capfd, *command, "plan.devices=2", "data.path=/no/such/corpus.jsonl")
    assert not (tmp_path / "r").exists()
    assert "Legal layouts on 2 × 80 GiB: 3, of which 3 fit" in text
    assert "are estimates" in text
    seconds = [float(row[-1]) for row in rows(text)]
    assert seconds == sorted(seconds)
    grids = [[item.split("=")[1] for item in paste[:3]] for paste in pastes(text)]
    assert grids == [row[:3] for row in rows(text)]
    assert grids[0] == ["1", "1", "2"]  # so small a model gains nothing from being split

    assert main([*command, "eval.batches=1", *pastes(text)[0]]) == 0
    assert "tp={} × pp={} × dp={}".format(*grids[0]) in capfd.readouterr().out


def test_less_memory_brings_sharding_and_recomputation_and_then_advice(capfd):
    model = ["model.hidden=2048", "data.seq_len=4096", "parallel.tp=1", "parallel.pp=1"]
    assert pastes(plan(capfd, *model, "precision=fp32"))[0][3:] == ["train.micro_batch=3"]

    text = plan(capfd, *model, "plan.memory_gib=0.5")
    assert rows(text)[0][-2:] == ["too", "big"]
    assert "No layout fits" in text and "leaving out parallel.tp, parallel.pp" in text
    text = plan(capfd, *model, re.search(r"plan.memory_gib=\S+", text)[0])
    assert "No layout fits" not in text
    assert {"train.recompute=true", "train.micro_batch=1"} < set(pastes(text)[0])
    assert {"ddp=fsdp", "optim.zero=true"} & set(pastes(text)[0])


def test_tensor_parallelism_across_nodes_is_slower(capfd):
    model = ["model.hidden=2048", "model.heads=8", "parallel.tp=8", "precision=bf16"]
    inside, across = (
        float(rows(plan(capfd, *model, f"plan.devices_per_node={size}"))[0][-1]) for size in (8, 4)
    )
    assert across > 2 * inside


def test_a_few_long_sequences_are_split_rather_than_pipelined(capfd):
    long = "data.seq_len=131072", "model.max_positions=131072", "train.global_batch=4"
    model = "model=llama", "model.hidden=4096", "model.heads=32", "model.kv_heads=8"
    text = plan(capfd, *long, *model, "precision=bf16", "plan.devices=64", "parallel.tp=8")
    _, cp, _, dp, *figures = rows(text)[0]
    assert int(cp) * int(dp) == 8 and "0.0%" in figures
    assert f"parallel.cp={cp}" in pastes(text)[0]


def test_a_users_own_model_and_optimizer(capfd, tmp_path):
    (code := tmp_path / "mine.py").write_text(USERS_CODE)
    mine = f"model.provider={code}:mixer", f"optim.name={code}:adagrad", "parallel.tp=1"
    text = plan(capfd, *tiny(*mine, "plan.devices=4", "optim.zero=false", "ddp=torch"))
    assert sorted(row[1] for row in rows(text)) == ["1", "2"]  # too few layers for pp=4

    text = " ".join(plan(capfd, *tiny(*mine, "plan.devices=1")).split())
    weights = 4 * (257 * 32 + 33 * 32 + 2 * 32)
    assert f"{weights:,} bytes of weights" in text
    assert f"{weights + 5 * 4:,} of optimizer state" in text  # a sum, and five step counters

    message = refusal(capfd, *tiny("task=plan", f"model.provider={code}:peeking"))
    assert "middle failed" in message and "x.is_meta" in message


@pytest.mark.fast
def test_one_rank_of_gpt3_builds_on_a_fake_process_group_as_planned():
    layout = "parallel.tp=8 parallel.pp=16 parallel.dp=8 train.micro_batch=1 ddp=local"
    config = tiny_config(*GPT3.split(), *layout.split(), "optim.zero=true")
    estimate = estimate_of(config)
    dist.init_process_group("fake", store=FakeStore(), rank=estimate.rank, world_size=1024)
    try:
        model = get_model(config, Mesh(config.parallel, estimate.rank, "meta", connected=True))
        assert dist.get_world_size(model.mesh.pp.process_group) == 16
    finally:
        dist.destroy_process_group()

    parameters = list(torch.nn.ModuleList(model).parameters())
    assert all(p.is_meta and p.grad.is_meta for p in parameters)
    updated = [shard.value for shard in model.shards if shard.value.numel()]
    masters = sum(s.value.nbytes for s in model.shards if s.value.dtype != s.tensor.dtype)
    whole = sum(p.nbytes for p in parameters)
    assert estimate.memory.weights == pytest.approx(whole + masters, rel=1e-3)  # but for padding
    assert estimate.memory.optimizer == sum(2 * value.nbytes + 4 for value in updated)
    assert estimate.parameters == pytest.approx(175e9, rel=0.01)
