import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from runner.__main__ import main
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.models.describe import describe
from runner.nn.batch import Batch
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, tiny, tiny_config

MOE = (
    "model.layers=2",
    "model.moe.experts=4",
    "model.init_std=0.3",
    "model.moe.balance_weight=0.5",
)


@pytest.mark.fast
@pytest.mark.parametrize("top_k", [1, 2])
def test_output_balance_loss_and_load_match_a_formula(top_k):
    config = tiny_config(*MOE, f"model.moe.top_k={top_k}")
    moe = describe(config, Mesh(config.parallel))["blocks.0"].mlp.to_empty(device="cpu")
    generator = torch.Generator().manual_seed(0)
    for parameter in moe.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    x, lengths = torch.randn(3, 16, 32, generator=generator), [16, 0, 5]
    labels = torch.where(torch.arange(16) < torch.tensor(lengths)[:, None], 1, -100)
    found = moe(x, batch := Batch({"labels": labels}))

    w, x = {name: p.detach().double() for name, p in moe.named_parameters()}, x.double()
    chances = (x @ w["router.weight"].T).softmax(-1)
    picked = (chances >= chances.topk(top_k).values[..., -1:]).double()
    gates = chances * picked / ((chances * picked).sum(-1, keepdim=True) if top_k > 1 else 1)
    inner = F.gelu(torch.einsum("bsh,efh->bsef", x, w["up.weight"]) + w["up.bias"])
    every = torch.einsum("bsef,ehf->bseh", inner, w["down.weight"]) + w["down.bias"]
    expected = (every * gates[..., None]).sum(2)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)

    shares = [
        (n, picked[i, :n].mean(0) / top_k, chances[i, :n].mean(0))
        for i, n in enumerate(lengths)
        if n
    ]
    balance = sum(n * 4 * (load @ chance) for n, load, chance in shares).item() / 2  # of two layers
    records = {name: total.item() for name, total in batch.records}
    assert batch.losses[0].item() == pytest.approx(0.5 * balance)
    assert records["moe/balance_loss"] == pytest.approx(balance)
    assert records["moe/max_load"] == pytest.approx(
        sum(n * load.max() for n, load, _ in shares) / 2
    )
    assert records["moe/load/3"] == pytest.approx(sum(n * load[3] for n, load, _ in shares) / 2)


def one_step(mesh, config, starve):
    model = get_model(config, mesh)
    for shard in model.shards if starve else ():  # the first two experts win every token
        if shard.name.endswith("mlp_norm.bias"):
            shard.value.fill_(1)
        if shard.name.endswith("router.weight"):
            shard.value[2:] -= 1
    tokens, labels = np.random.default_rng(0).integers(257, size=(2, 12, 16))
    labels[np.arange(16) >= np.arange(12)[:, None]] = -100
    samples = {"tokens": tokens, "labels": labels, "sample_ids": np.arange(12)}
    mine = {name: np.split(array, mesh.dp.size)[mesh.dp.rank] for name, array in samples.items()}
    found = Trainer(config, model).backward(mine)
    return found, pieces(model.trainable, lambda shard: shard.grad * found.unscale)


@pytest.mark.parametrize(
    ("layout", "starve"),
    [
        ("parallel.tp=2 parallel.dp=2 parallel.ep=2 train.recompute=true", False),
        ("parallel.pp=2 parallel.dp=2 parallel.ep=2 ddp=fsdp train.micro_batch=1", False),
        ("parallel.dp=4 parallel.ep=2 ddp=local ddp.bucket_mib=0.01 train.recompute=true", True),
    ],
)
def test_gradients_from_equal_weights_match_one_process(layout, starve):
    ((plain, expected),) = on_ranks(one_step, tiny_config(*MOE), starve)
    found, parts = zip(*on_ranks(one_step, tiny_config(*MOE, *layout.split()), starve), strict=True)
    assert (plain.statistics["moe/load/2"] + plain.statistics["moe/load/3"] == 0) == starve
    assert found[0].statistics == pytest.approx(plain.statistics, rel=1e-5)
    assert (found[0].loss, found[0].norm) == pytest.approx((plain.loss, plain.norm), rel=1e-5)
    torch.testing.assert_close(assemble(parts), assemble([expected]), rtol=1e-4, atol=1e-6)


@pytest.mark.fast
def test_the_experts_biases_do_not_decay():
    config = tiny_config(*MOE)
    trainer = Trainer(config, get_model(config, Mesh(config.parallel)))
    before = {shard.name: shard.value.add_(1).clone() for shard in trainer.model.shards}
    trainer.optimizer.step(0.1)  # with no gradient, only the decay moves a weight
    moved = {s.name for s in trainer.model.shards if not torch.equal(s.value, before[s.name])}
    assert "blocks.0.mlp.up.weight" in moved
    assert not [name for name in moved if name.endswith("bias")]


def test_verify_reports_the_flips_that_rounding_causes_and_still_passes(tmp_path, capfd):
    layout = ("precision=bf16", "parallel.tp=2", "model.moe.experts=8", "model.layers=2")
    assert main(tiny("task=verify", f"run_dir={tmp_path}/run", *layout)) == 0
    flipped, total = re.search(
        r"routing flips +(\d+) of (\d+)", "".join(capfd.readouterr())
    ).groups()
    assert int(total) == 3 * 12 * 16 * 2  # steps, samples, positions, layers
    assert 0 < int(flipped) < int(total) / 10
