"""What a step does to the weights, the EMA and the loss scale."""

import math

import pytest
import torch

from runner.__main__ import main
from runner.assembly import get_model
from runner.checkpoint.manifest import Manifest
from runner.train.skipping import LossScaler
from runner.train.state import Snapshot
from runner.train.trainer import Trainer
from tests.support import (
    assemble,
    last_checkpoint,
    metrics,
    on_ranks,
    pieces,
    refusal,
    saved_tensors,
    tiny,
    tiny_config,
    train,
)
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import my_samples, uneven_samples


def weights_by_step(mesh, config, steps):
    trainer = Trainer(config, get_model(config, mesh))
    history = [pieces(trainer.model.shards)]
    for _ in range(steps):
        trainer.update(trainer.backward(my_samples(mesh)))
        history.append(pieces(trainer.model.shards))
    averages = trainer.ema.tensors if trainer.ema else {}
    return history, pieces(averages, averages.get)


def run_steps(steps, *overrides):
    histories, averages = zip(
        *on_ranks(weights_by_step, tiny_config(*overrides), steps), strict=True
    )
    return [assemble(ranks) for ranks in zip(*histories, strict=True)], assemble(averages)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_steps_match_a_plain_optimizer_without_decay_on_norms_and_biases(name):
    settings = "schedule.name=constant schedule.warmup_steps=0 optim.lr=0.01"
    settings += " optim.weight_decay=0.5 optim.eps=0.001"
    history, _ = run_steps(
        3, f"optim.name={name}", "parallel.dp=2", "optim.zero=true", *settings.split()
    )
    weights = {key: tensor.double() for key, tensor in history[0].items()}
    exempt = [key for key in weights if key.endswith("bias") or "norm" in key]
    groups = [
        {"params": [weights[key] for key in weights if key not in exempt], "weight_decay": 0.5},
        {"params": [weights[key] for key in exempt], "weight_decay": 0},
    ]
    plain = (
        torch.optim.SGD(groups, 0.01)
        if name == "sgd"
        else torch.optim.AdamW(groups, 0.01, (0.9, 0.95), 1e-3)
    )
    samples = {key: torch.tensor(array) for key, array in uneven_samples(257).items()}
    for _ in range(3):
        copies = {key: tensor.clone() for key, tensor in weights.items()}
        for key, grad in loss_and_gradients(copies, samples["tokens"], samples["labels"], 4)[
            1
        ].items():
            weights[key].grad = grad
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        plain.step()
    torch.testing.assert_close(history[-1], weights, rtol=1e-4, atol=1e-6, check_dtype=False)


def test_copies_stay_equal_bit_for_bit():
    layout = (
        "parallel.tp=2 parallel.pp=2 parallel.dp=2 parallel.sequence_parallel=true optim.zero=true"
    )
    # `assemble` compares the copies of tied, replicated and ZeRO-shared weights at every step.
    history, _ = run_steps(
        20, *layout.split(), "model.dropout=0.1", "train.micro_batch=6", "model.layers=2"
    )
    assert all(not torch.equal(history[0][name], history[-1][name]) for name in history[0])


@pytest.mark.parametrize(
    "settings",
    ["ema.warmup=true", "parallel.dp=2 optim.zero=true precision=bf16", "parallel.dp=2 ddp=fsdp"],
)
def test_ema_matches_float64_and_skips_frozen_parameters(settings):
    history, averages = run_steps(
        5, "ema.decay=0.3", "train.freeze=[blocks.0.*]", *settings.split()
    )
    expected = {k: v.double() for k, v in history[0].items() if not k.startswith("blocks.0.")}
    for updates, weights in enumerate(history[1:]):
        decay = min(0.3, (1 + updates) / (10 + updates)) if "warmup" in settings else 0.3
        expected = {k: decay * v + (1 - decay) * weights[k].double() for k, v in expected.items()}
    torch.testing.assert_close(averages, expected, rtol=1e-6, atol=1e-8, check_dtype=False)
    assert torch.equal(history[0]["blocks.0.mlp.up.weight"], history[-1]["blocks.0.mlp.up.weight"])


@pytest.mark.parametrize("engine", ["optim.zero=true", "ddp=fsdp"])
def test_training_is_bit_equal_with_and_without_ema(engine, tmp_path):
    run = ("parallel.dp=2", "eval.every=2", engine)
    rows = train(tmp_path / "on", *run, "ema.decay=0.9")
    assert rows[-1]["valid/ema_loss"] > rows[-1]["valid/loss"]
    for row in rows:
        row.pop("valid/ema_loss", None)
    assert rows == train(tmp_path / "off", *run)


def overflow_on_each_rank_in_turn(mesh, config):
    trainer = Trainer(config, get_model(config, mesh))
    trainer.update(trainer.backward(my_samples(mesh)))

    def state():
        parts = Snapshot.of([trainer.optimizer, trainer.ema], trainer.progress).tensors
        return [
            t.clone()
            for t in (*(s.value for s in trainer.model.shards), *(p.values for p in parts.values()))
        ]

    before, rows = state(), []
    norm = next(shard for shard in trainer.model.shards if "norm" in shard.name)  # a copy at tp 1
    for culprit in range(mesh.world.size):
        poison = math.inf if mesh.rank == culprit else 1.0
        with norm.tensor.register_hook(lambda grad, poison=poison: grad * poison):
            rows.append(trainer.update(trainer.backward(my_samples(mesh))))
    unmoved = all(map(torch.equal, before, state()))
    return [(row["train/skipped"], row["train/loss_scale"]) for row in rows], unmoved


def test_an_overflow_on_any_rank_makes_all_skip():
    config = tiny_config(
        "parallel.tp=2",
        "parallel.pp=2",
        "precision=fp16",
        "ema.decay=0.9",
        "precision.loss_scale.initial=1024",
    )
    steps = [(True, 1024), (True, 1024), (True, 512), (True, 256)]
    assert on_ranks(overflow_on_each_rank_in_turn, config) == [(steps, True)] * 4


@pytest.mark.fast
def test_the_loss_scale_grows_falls_and_has_a_floor():
    rule = "initial=8", "window=2", "hysteresis=2", "min=4"
    scaler = LossScaler(
        tiny_config("precision=fp16", *(f"precision.loss_scale.{key}" for key in rule))
    )
    scales = []
    for overflow in (0, 0, 1, 0, 1, 1, 1, 0, 0, 1):
        scaler.update(bool(overflow))
        scales.append(scaler.scale)
    assert scales == [8, 16, 16, 16, 8, 4, 4, 4, 8, 8]


def test_a_constant_loss_scale_stays(tmp_path):
    constant = ("precision.loss_scale.dynamic=false", "precision.loss_scale.initial=1e12")
    assert main(tiny(f"run_dir={tmp_path}", "precision=fp16", *constant)) == 1
    rows = metrics(tmp_path)
    assert [(row["train/skipped"], row["train/loss_scale"]) for row in rows] == [(True, 1e12)] * 6


def test_lasting_nan_ends_the_run_and_keeps_the_good_checkpoint(tmp_path, capfd):
    run = (
        f"run_dir={tmp_path}",
        "train.steps=30",
        "checkpoint.every=1",
        "checkpoint.keep=2",
        "parallel.pp=2",
    )
    assert main(tiny(*run, "train.stop_at=2")) == 0
    assert main(tiny(*run, "optim.lr=1e30", "train.max_skipped=4")) == 1
    message = capfd.readouterr().err
    assert "not finite in 4 steps in a row" in message and "Traceback" not in message
    assert [(row["train/skipped"], row["train/grad_norm"]) for row in metrics(tmp_path)[3:]] == [
        (True, None)
    ] * 4
    assert Manifest.read(tmp_path / "checkpoints/iter_0000002").step == 2


def test_a_freeze_glob_must_match(tmp_path, capfd):
    message = refusal(
        capfd, *tiny(f"run_dir={tmp_path}/run", "train.freeze=[block.0.*]", "parallel.pp=2")
    )
    assert "block.0.* matches no parameter" in message
    assert not (tmp_path / "run").exists()


def test_freezing_and_ema_can_change_at_a_resume(tmp_path):
    def weights(*overrides):
        train(tmp_path, "parallel.pp=2", *overrides)
        return saved_tensors(last_checkpoint(tmp_path))

    first, last = "blocks.0.mlp.up.weight", "blocks.3.mlp.up.weight"
    before = weights("train.stop_at=2", "train.freeze=[blocks.0.*]")
    after = weights("train.stop_at=3", "train.freeze=[blocks.3.*]", "ema.decay=0.75")
    assert torch.equal(before[f"model/{last}"], after[f"model/{last}"])
    assert after[f"optimizer/step/{first}"] == 1 and after["optimizer/step/head.norm.weight"] == 3
    average = 0.75 * before[f"model/{first}"] + 0.25 * after[f"model/{first}"]
    assert not torch.equal(before[f"model/{first}"], after[f"model/{first}"])
    torch.testing.assert_close(after[f"ema/{first}"], average, rtol=1e-6, atol=1e-8)


def state_share(mesh, config):
    trainer = Trainer(config, get_model(config, mesh))
    trainer.update(trainer.backward(my_samples(mesh)))
    held = sum(state["exp_avg"].numel() for state in trainer.optimizer.inner.state.values())
    assert held == sum(average.numel() for average in trainer.ema.tensors.values())
    return held, [shard.tensor.numel() for shard in trainer.model.shards]


def test_zero_gives_each_rank_a_fair_share_of_the_state():
    ranks = on_ranks(state_share, tiny_config("parallel.dp=4", "optim.zero=true", "ema.decay=0.9"))
    total = sum(ranks[0][1])
    assert sum(held for held, _ in ranks) == total
    assert max(held for held, _ in ranks) <= 1.01 * total / 4
