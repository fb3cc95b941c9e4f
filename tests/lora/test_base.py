"""A checkpoint holds the adapters alone, and works only with their base."""

import errno
import json
import os
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from runner.__main__ import main
from runner.assembly import get_model, parameter_count
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.job.host_memory import check_host_memory
from runner.train.trainer import Trainer
from tests.support import (
    last_checkpoint,
    metrics,
    refusal,
    saved_tensors,
    theirs,
    tiny,
    tiny_config,
    train,
)

LORA = ("model.lora.rank=2", "optim.lr=0.02", "train.steps=4", "ema.decay=0.5")
SMALL = ("model.layers=2", "model.hidden=32", "model.heads=4")


def manifest(run):
    return json.loads((last_checkpoint(run) / "manifest.json").read_text())


def loss(folder, *overrides):
    command = ["task=eval", "eval.batches=1", "device=cpu", f"eval.out={folder}/eval.json"]
    command += ["train.global_batch=12"]
    assert main([*command, *overrides]) == 0
    result = json.loads((folder / "eval.json").read_text())["loss"]
    (folder / "eval.json").unlink()
    return result


@pytest.mark.parametrize("kind", ["pretrained", "checkpoint", "seed"])
def test_a_run_resumes_exactly_and_merges_on_each_kind_of_base(kind, tmp_path):
    if kind == "pretrained":
        base = [f"model.pretrained={theirs.save_random('gpt2', tmp_path / 'base')}"]
    elif kind == "checkpoint":
        train(tmp_path / "base", *SMALL, "train.steps=2")
        base = [f"checkpoint.load={tmp_path}/base"]
    else:
        base = ["seed=7", "model.init_std=0.1"]
    whole = train(tmp_path / "whole", *SMALL, *LORA, *base)
    train(run := tmp_path / "parts", *SMALL, *LORA, *base, "train.stop_at=2")
    if kind == "checkpoint":  # its run goes on, which must not change the base
        train(tmp_path / "base", *SMALL, "train.steps=3")
    assert train(run, *SMALL, *LORA, *base) == whole
    assert all("lora_" in name for name in saved_tensors(last_checkpoint(run)))
    assert manifest(run)["format_version"] == 3

    export = ["task=export", "export.format=release", f"export.out={tmp_path}/merged"]
    assert main([*export, f"checkpoint.load={run}", "checkpoint.weights=ema"]) == 0
    averaged = loss(tmp_path, f"checkpoint.load={run}", "checkpoint.weights=ema")
    assert averaged != loss(tmp_path, f"checkpoint.load={run}")
    assert loss(tmp_path, f"checkpoint.load={tmp_path}/merged") == pytest.approx(averaged, rel=1e-5)


def test_frozen_adapters_are_no_concern_of_the_base_or_of_an_export(tmp_path):
    base = theirs.save_random("gpt2", tmp_path / "base")
    frozen = *SMALL, *LORA, "train.freeze=[*.lora_A]"
    train(run := tmp_path / "run", f"model.pretrained={base}", *frozen, "checkpoint.every=2")
    early, late = (saved_tensors(run / f"checkpoints/iter_000000{step}") for step in (2, 4))
    changed = {
        name for name in late if name.startswith("model/") and not late[name].equal(early[name])
    }
    assert {name.rpartition(".")[2] for name in changed} == {"lora_B"}

    export = "task=export", f"checkpoint.load={run}", f"export.out={tmp_path}/merged"
    assert main([*export, "export.format=hf", *frozen]) == 0
    merged = loss(tmp_path, f"model.pretrained={tmp_path}/merged", "data.seq_len=16")
    assert merged == pytest.approx(loss(tmp_path, f"checkpoint.load={run}"), rel=1e-5)


def test_another_base_is_refused_and_a_moved_one_is_found(tmp_path, capfd):
    base, run = theirs.save_random("gpt2", tmp_path / "base"), tmp_path / "run"
    command = tiny(f"run_dir={run}", *SMALL, *LORA, "precision=bf16")
    assert main([*command, f"model.pretrained={base}", "train.stop_at=2"]) == 0
    expected = loss(tmp_path, f"checkpoint.load={run}")  # in fp32

    moved = shutil.copytree(base, tmp_path / "moved")
    tensors = load_file(base / "model.safetensors")
    weight = tensors["transformer.h.1.mlp.c_fc.weight"]
    weight[5, 7] = weight[5, 7].nextafter(torch.tensor(9.0))  # which bf16 can't tell apart
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    load = (f"checkpoint.load={run}", "device=cpu")
    for other in (
        [*command, f"model.pretrained={base}"],
        ["task=eval", *load],
        ["task=export", *load, f"export.out={tmp_path}/out"],
        ["task=export", *load, f"export.out={tmp_path}/out", "export.format=peft"],
    ):
        assert f"{base} is another base" in refusal(capfd, *other)
    assert not (tmp_path / "out").exists()

    shutil.rmtree(base)
    message = refusal(capfd, "task=eval", *load)
    assert str(base) in message and "model.lora.base" in message
    assert loss(tmp_path, *load, f"model.lora.base={moved}") == expected
    assert main([*command, f"model.pretrained={moved}"]) == 0
    assert len(metrics(run)) == 4 and manifest(run)["base"]["pretrained"] == str(moved)


@pytest.mark.parametrize("links", [True, False])
def test_a_run_keeps_a_base_that_its_own_run_prunes(links, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.EXDEV, "another device")))
    base, run = tmp_path / "base", tmp_path / "run"
    full = (*SMALL, "checkpoint.every=1", "checkpoint.keep=2", "train.steps=5")
    train(base, *full, "train.stop_at=2")
    first, second = sorted((base / "checkpoints").glob("iter_*"))
    load = f"checkpoint.load={base}" if links else f"checkpoint.load=[{first},{second}]"
    whole = train(tmp_path / "whole", *SMALL, *LORA, load)
    train(run, *SMALL, *LORA, load, "train.stop_at=2")
    assert (second / "manifest.json").stat().st_nlink == (3 if links else 1)
    train(base, *full)
    assert not second.exists()

    moved = run.rename(tmp_path / "moved")
    branch = train(tmp_path / "branch", *SMALL, *LORA, f"checkpoint.branch={moved}")
    assert train(moved, *SMALL, *LORA) == whole and branch[-1] == whole[-1]
    expected = loss(tmp_path, f"checkpoint.load={moved}")
    shutil.rmtree(moved)
    assert loss(tmp_path, f"checkpoint.load={tmp_path}/branch") == expected
    alone = shutil.copytree(last_checkpoint(tmp_path / "branch"), tmp_path / "alone")
    assert loss(tmp_path, f"checkpoint.load={alone}") == expected


def test_keys_that_cannot_take_effect_are_refused(tmp_path, capfd):
    def refused(run, *overrides):
        return refusal(capfd, *tiny(f"run_dir={tmp_path}/{run}", *SMALL, *overrides))

    train(tmp_path / "full", *SMALL, "train.steps=1")
    train(tmp_path / "lora", *SMALL, *LORA, "train.steps=1")
    assert manifest(tmp_path / "full")["format_version"] == 2  # which older versions read
    assert "trained without adapters" in refused("full", *LORA)
    assert "have model.lora.rank=2" in refused("lora", "model.lora.rank=4")
    assert "did you mean *.query" in refused("new", *LORA, "model.lora.targets=[query]")
    experts = ("model.moe.experts=2", "model.lora.targets=['*.up']")
    assert "blocks.0.mlp.up (ExpertLinear)" in refused("new", *LORA, *experts)
    biased = ("model.moe.experts=2", "model.moe.balance=bias", "model.moe.bias_rate=0.1")
    assert "model.moe.bias_rate" in refused("new", *LORA, *biased)
    assert "ids end at 256" in refused("new", *LORA, "model.lora.tokens=[257]")
    export = ("task=export", "export.format=peft", f"export.out={tmp_path}/out")
    assert "have none" in refusal(capfd, *export, f"checkpoint.load={tmp_path}/full")


@pytest.mark.fast
def test_the_base_is_held_once_in_half_precision():
    config = tiny_config("model=llama", "precision=bf16", *LORA)
    trainer = Trainer(config, model := get_model(config, Mesh(config.parallel)))
    assert {shard.name.rpartition(".")[2] for shard in model.trainable} == {"lora_A", "lora_B"}
    assert set(trainer.optimizer.shards) == set(trainer.ema.tensors) == set(model.trainable)
    for shard in set(model.shards) - set(model.trainable):
        assert shard.tensor.grad is None and not hasattr(shard.tensor, "half_copy")
        assert shard.value.dtype == (torch.bfloat16 if shard.value.dim() == 2 else torch.float32)


def test_fp16_follows_fp32_and_resumes_exactly_after_overflows(tmp_path):
    run = (*SMALL, *LORA, "model=llama", "precision=fp16")
    fitting = train(tmp_path / "fp16", *run, "precision.loss_scale.initial=1024")
    for row, exact in zip(fitting, train(tmp_path / "fp32", *run, "precision=fp32"), strict=True):
        for name in ("train/loss", "train/grad_norm"):
            assert row[name] == pytest.approx(exact[name], rel=0.01)

    run += ("precision.loss_scale.initial=8388608", "train.steps=12")
    whole = train(tmp_path / "whole", *run)
    train(tmp_path / "parts", *run, "train.stop_at=3")
    assert train(tmp_path / "parts", *run) == whole
    assert whole[-1]["train/loss_scale"] < 8388608
    tensors = saved_tensors(last_checkpoint(tmp_path / "whole"))
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert tensors["model/blocks.0.mlp.up.lora_B"].any()


@pytest.mark.fast
def test_a_base_needs_no_memory_for_training_state(monkeypatch):
    three_bytes_each = SimpleNamespace(total=3 * parameter_count(tiny_config("model.hidden=256")))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: three_bytes_each)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    check_host_memory(tiny_config("model.hidden=256", "precision=bf16", *LORA))
    for larger in (LORA, ["precision=bf16"]):
        with pytest.raises(InputError, match="need at least"):
            check_host_memory(tiny_config("model.hidden=256", *larger))


def test_damaged_adapters_fall_back_to_older_ones_on_the_same_base(tmp_path):
    keys = ("model.layers=1", "model.lora.rank=2", "checkpoint.every=1", "train.steps=3")
    expected = train(tmp_path / "whole", *keys)
    train(tmp_path / "run", *keys, "train.stop_at=2")
    (file,) = last_checkpoint(tmp_path / "run").glob("*/*.distcp")
    file.write_bytes(bytes(file.stat().st_size))
    assert train(tmp_path / "run", *keys) == expected
    assert (tmp_path / "run/checkpoints/damaged_1_iter_0000002").is_dir()
    assert manifest(tmp_path / "run")["base"] == manifest(tmp_path / "whole")["base"]
