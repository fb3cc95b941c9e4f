"""Adapters learn the same on every layout."""

import json

import pytest
import torch

from runner.__main__ import main
from runner.assembly import get_model
from runner.train.trainer import Trainer
from tests.support import (
    ROOT,
    assemble,
    assert_same_run,
    last_checkpoint,
    on_ranks,
    pieces,
    tiny,
    tiny_config,
    train,
)
from tests.support.observing import estimate_of, observe_step, some_samples

LORA = ("model.lora.rank=3", "model.layers=2", "optim.lr=0.02", "train.steps=4", "eval.every=2")
LORA += ("model.lora.tokens=[32,101,256]",)
PALM = f"model.provider={ROOT}/examples/palm/palm.py:palm"
# What is trained, and how it is laid out.
CASES = [
    ("model.dropout=0.1 model.lora.dropout=0.2 ema.decay=0.9", "parallel.tp=2 parallel.pp=2"),
    (
        "model=llama model.kv_heads=1 model.lora.targets=['*.query','*.value','*.down'] "
        "model.lora.dropout=0.2 model.tied=false",
        "parallel.tp=2 parallel.sequence_parallel=true parallel.dp=2 ddp=fsdp train.recompute=true",
    ),
    (
        "model=t5 optim.name=muon model.lora.dropout=0.2",
        "parallel.dp=2 optim.zero=true train.recompute=selective",
    ),
    ("model=llama model.moe.experts=2", "parallel.dp=2 parallel.ep=2 ddp=torch"),
    ("model=qwen3 optim.name=sgd model.lora.dropout=0.2", "parallel.cp=2 ddp=local"),
]


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_a_run_and_its_bases_fingerprint_equal_those_of_one_process(model, layout, tmp_path):
    expected = train(tmp_path / "one", *LORA, *model.split())
    assert_same_run(train(tmp_path / "many", *LORA, *model.split(), *layout.split()), expected)
    one, many = (
        json.loads((last_checkpoint(tmp_path / name) / "manifest.json").read_text())["base"]
        for name in ("one", "many")
    )
    assert one == many and one["fingerprint"]


def test_token_rows_and_dropout_are_exact(tmp_path):
    run = (*LORA, "model=llama", "model.lora.dropout=0.2", "train.exact=true")
    assert train(tmp_path / "many", *run, "parallel.tp=2") == train(tmp_path / "one", *run)


def test_a_users_model_in_bf16_verifies_from_a_checkpoint(tmp_path):
    run = (*LORA, PALM, "model.name=palm", "+model.options.expansion=4", "precision=bf16")
    train(tmp_path / "run", *run)
    layout = ("parallel.tp=2", "parallel.dp=2", "ddp=fsdp")
    verify = ("task=verify", f"checkpoint.load={tmp_path}/run", "optim.lr=1e-3")
    assert main(tiny(*run, *verify, *layout)) == 0


def test_a_plan_counts_what_real_ranks_hold_and_send():
    layout = ("parallel.tp=2", "parallel.dp=2", "ddp=fsdp", "precision=bf16", "train.micro_batch=3")
    # The plan also counts the padded Bs, which `observe_step` can't see. They don't grow with this.
    tokens = ("data.seq_len=128", "model.max_positions=128")
    config = tiny_config("model=llama", *LORA, *layout, *tokens)
    estimate = estimate_of(config)
    planned, real = estimate.memory._asdict(), on_ranks(observe_step, config)[estimate.rank]
    for part in ("weights", "gradients", "optimizer"):
        assert planned[part] == real[part], part
    assert planned["activations"] == pytest.approx(real["activations"], rel=0.02)
    assert estimate.traffic._asdict() == pytest.approx(real["sent"], rel=0.1)


def test_compiled_blocks_are_whole_graphs_with_the_same_gradients():
    run = ("model=llama", "model.lora.rank=3", "model.lora.targets=['*.query','*.value','*.mlp.*']")
    run += (
        "model.layers=3",
        "model.lora.dropout=0.2",
        "parallel.tp=2",
        "parallel.sequence_parallel=true",
        "train.recompute=selective",
    )
    eager, _ = zip(*on_ranks(gradients, tiny_config(*run)), strict=True)
    found, graphs = zip(*on_ranks(gradients, tiny_config(*run, "train.compile=true")), strict=True)
    assert all(gradient.any() for gradient in assemble(eager).values())
    torch.testing.assert_close(assemble(found), assemble(eager), rtol=1e-4, atol=1e-7)
    assert graphs == (4, 4)  # the first block, whose input needs no gradient; the others; the loss


def gradients(mesh, config):
    """Those of the second step, when no B is zero, and the number of graphs compiled."""
    graphs = []

    def backend(graph, inputs):  # traces both passes, but needs no C++ compiler
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    trainer = Trainer(config, get_model(config, mesh))
    samples = some_samples(config, config.train.global_batch)
    with torch.compiler.set_stance(force_backend=backend):
        trainer.update(trainer.backward(samples))
        trainer.backward(samples)
    return pieces(trainer.model.trainable, lambda shard: shard.grad), len(graphs)
