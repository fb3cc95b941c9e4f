"""Shared experts, dense layers, balancing by a bias, and replicated key-value heads."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from runner.__main__ import main
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.models.describe import describe
from runner.nn.batch import Batch
from runner.pipeline.objective import Objective
from runner.train.trainer import Trainer
from tests.support import assert_same_run, last_checkpoint, saved_tensors, tiny, tiny_config, train
from tests.support.runs import MOE

BIAS = "blocks.{}.mlp.router.bias"


@pytest.mark.fast
def test_the_bias_chooses_but_does_not_weigh_and_shared_experts_add():
    config = tiny_config(*MOE)
    moe = describe(config, Mesh(config.parallel))["blocks.1"].mlp.to_empty(device="cpu")
    generator = torch.Generator().manual_seed(0)
    for tensor in moe.state_dict().values():
        tensor.normal_(0, 0.3, generator=generator)
    x = torch.randn(3, 16, 32, generator=generator)
    found = moe(x, batch := Batch({"labels": torch.ones(3, 16)}))

    w, x = {name: tensor.double() for name, tensor in moe.state_dict().items()}, x.double()
    chances = (x @ w["router.weight"].T).softmax(-1)
    scores = chances + w["router.bias"]
    assert (scores.argmax(-1) != chances.argmax(-1)).any()
    gates = chances * (scores >= scores.topk(2).values[..., -1:])

    def expert(gate, up, down):
        return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T

    routed = map(expert, w["gate.weight"], w["up.weight"], w["down.weight"])
    expected = (torch.stack([*routed], -1) * F.normalize(gates, p=1, dim=-1)[:, :, None]).sum(-1)
    shared = [w[f"shared.{name}.weight"] for name in ("gate", "up", "down")]
    expected += sum(map(expert, shared[0].chunk(2), shared[1].chunk(2), shared[2].chunk(2, 1)))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert batch.losses == []


@pytest.mark.fast
def test_the_bias_moves_once_a_step_by_the_labelled_tokens_of_the_whole_batch():
    config = tiny_config(*MOE, "train.micro_batch=4", "train.recompute=true")
    trainer = Trainer(config, model := get_model(config, Mesh(config.parallel)))
    tokens, labels = np.random.default_rng(0).integers(257, size=(2, 12, 16))
    labels[np.arange(16) >= np.arange(12)[:, None]] = -100
    samples = {"tokens": tokens, "labels": labels, "sample_ids": np.arange(12)}
    routers, choices = [model.layers()[f"blocks.{i}"].mlp.router for i in (1, 2)], []
    hooks = [r.register_forward_hook(lambda _, __, out: choices.append(out[1])) for r in routers]
    trainer.pipeline.run(
        [Batch({"tokens": torch.tensor(tokens), "labels": torch.tensor(labels)})], Objective()
    )
    for hook in hooks:
        hook.remove()

    overflowed = trainer.backward(samples | {"tokens": tokens * 0})
    trainer.update(dataclasses.replace(overflowed, norm=math.inf))
    assert not any(router.bias.any() for router in routers)

    trainer.update(trainer.backward(samples))
    for router, chosen in zip(routers, choices, strict=True):
        counts = np.bincount(chosen.numpy()[labels != -100].flatten(), minlength=4)
        np.testing.assert_allclose(router.bias, 0.01 * np.sign(counts.mean() - counts), rtol=1e-6)
    assert not torch.equal(routers[0].bias, routers[1].bias)


def test_two_layouts_and_a_resume_give_the_run_and_the_biases_of_one_process(tmp_path):
    run = (*MOE, "model.moe.balance=both", "train.steps=12", "train.micro_batch=3", "ema.decay=0.9")
    expected = train(tmp_path / "one", *run)
    first = "parallel.tp=2 parallel.dp=2 parallel.ep=2 optim.zero=true train.recompute=true"
    second = "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true"
    third = "parallel.cp=2 ddp=fsdp"
    train(tmp_path / "split", *run, *first.split(), "train.stop_at=4")
    train(tmp_path / "split", *run, *second.split(), "train.stop_at=8")
    assert_same_run(train(tmp_path / "split", *run, *third.split()), expected)
    one, split = (saved_tensors(last_checkpoint(tmp_path / name)) for name in ("one", "split"))
    for key in (f"model/{BIAS.format(layer)}" for layer in (1, 2)):
        assert one[key].any()
        assert torch.equal(split[key], one[key])


def test_verify_and_plan_cover_them(tmp_path, capfd):
    assert main(tiny("task=verify", f"run_dir={tmp_path}/run", *MOE, "parallel.tp=2")) == 0
    plan = tiny("task=plan", *MOE, "model=olmo2", "parallel.tp=4", "plan.devices=4")
    assert main(plan) == 0


def test_compiled_layers_share_a_graph_and_count_no_recomputation():
    def biases(*overrides):
        config = tiny_config(*MOE, "model.moe.dense_layers=0", "train.micro_batch=6", *overrides)
        trainer = Trainer(config, model := get_model(config, Mesh(config.parallel)))
        tokens, labels = np.random.default_rng(0).integers(257, size=(2, 12, 16))
        samples = {"tokens": tokens, "labels": labels, "sample_ids": np.arange(12)}
        trainer.update(trainer.backward(samples))
        return [shard.value for shard in model.shards if shard.name.endswith("router.bias")]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        found = biases("train.compile=true", "train.recompute=true")
    torch.testing.assert_close(found, biases(), rtol=0, atol=0)
    assert len(graphs) == 3  # one for the blocks, and two for the loss
