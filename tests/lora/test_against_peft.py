"""Adapters go to and from `peft`, and have its gradients."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from runner import api
from runner.__main__ import main
from runner.config.request import Request
from runner.config.sharing import PublicView
from runner.data.iterators import DataIterators, Share
from runner.distributed.mesh import Mesh
from runner.job.build import start_trainer
from runner.job.prepare import prepare_job
from runner.lora.peft_tensors import as_peft_has_them, token_rows_for_peft
from runner.resolve.stored import inherit
from tests.support import last_checkpoint, metrics, refusal, theirs, tiny_config
from tests.support.adapters import RUN, TOKENS, export, logits, save_base

ADAPTERS = {
    "llama_biased": {
        "target_modules": "all-linear",
        "trainable_token_indices": {"embed_tokens": [32, 101], "lm_head": [32, 101]},
    },
    "llama": {
        "target_modules": ["q_proj", "v_proj"],
        "layers_to_transform": [1],
        "trainable_token_indices": [32, 101],
    },
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "flan": {"target_modules": ["q", "k", "o", "wi_1"], "use_rslora": True},
    "gpt_neox": {"target_modules": "all-linear"},
    "mixtral": {"target_modules": ["k_proj", "o_proj"]},
}


def save_adapter(kind, folder):
    """A base in `folder / "base"`, and an adapter in `folder / "adapter"` whose B isn't zero."""
    base = theirs.load(save_base(kind, folder / "base"))
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **ADAPTERS[kind])
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.fast
@pytest.mark.parametrize("kind", ADAPTERS)
def test_gradients_equal_pefts(kind, tmp_path):
    model = save_adapter(kind, tmp_path)
    config = tiny_config(f"model.lora.adapter={tmp_path}/adapter", "model.moe.balance_weight=0")
    request, conflicts = inherit(Request(config, frozenset({"model.moe.balance_weight"})))
    assert not conflicts
    job = prepare_job(request)
    trainer = start_trainer(job, Mesh(job.config.parallel))
    data = DataIterators(job.config, job.data, trainer.progress, Share(0, 1))
    gradients = trainer.backward(samples := next(data.train))

    (loss := theirs.mean_loss(model.get_base_model(), samples)).backward()
    expected = {
        name.replace(".default", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    ours = {shard.name: shard.grad * gradients.unscale for shard in trainer.model.trainable}
    assert gradients.loss == pytest.approx(loss.item(), rel=1e-5)
    assert all(gradient.any() for gradient in expected.values())
    zeros = {name: 0 for name in ours if name.endswith("lora_tokens")}
    rows = token_rows_for_peft(job.config.model, ours, zeros)
    torch.testing.assert_close(dict((*as_peft_has_them(job.config.model, ours), *rows)), expected)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("llama", "['*']"),
        ("gpt2", "['*.query','*.value','blocks.1.mlp.*']"),
        ("t5", "['*']"),
        ("gpt_neox", "['*.key','*.value']"),
    ],
)
def test_the_adapter_in_peft_and_the_merged_export_are_the_trained_model(kind, targets, tmp_path):
    base, run = save_base(kind, tmp_path / "base"), tmp_path / "run"
    lora = ("model.lora.rank=3", f"model.lora.targets={targets}", "optim.lr=0.02", "train.steps=3")
    lora += ("schedule.warmup_steps=0", f"model.pretrained={base}", f"run_dir={run}")
    assert main([*RUN, *lora]) == 0
    adapter = export(tmp_path / "adapter", f"checkpoint.load={run}", "export.format=peft")
    merged = export(tmp_path / "merged", f"checkpoint.load={run}")

    in_peft = peft.PeftModel.from_pretrained(theirs.load(base), adapter)
    assert peft.get_peft_model_state_dict(in_peft).keys() == (
        load_file(adapter / "adapter_model.safetensors").keys()
    )
    expected = logits(theirs.load(merged))
    torch.testing.assert_close(logits(in_peft), expected, atol=1e-4, rtol=1e-4)
    assert (logits(theirs.load(base)) - expected).abs().max() > 0.1

    fields = {"decoder_tokens": TOKENS} if kind == "t5" else {}
    for source in (run, adapter):
        ours = api.load(source, ["device=cpu"]).model(TOKENS, **fields)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_a_peft_adapter_trains_further_and_resumes(tmp_path):
    save_adapter("llama", tmp_path)
    command = [*RUN, f"model.lora.adapter={tmp_path}/adapter", "train.steps=3"]
    assert main([*command, f"run_dir={tmp_path}/whole"]) == 0
    assert main([*command, f"run_dir={tmp_path}/parts", "train.stop_at=1"]) == 0
    assert main([*command, f"run_dir={tmp_path}/parts"]) == 0
    assert metrics(tmp_path / "parts")[-1] == metrics(tmp_path / "whole")[-1]


@pytest.mark.parametrize("key", ["model.lora.adapter", "checkpoint.load"])
def test_an_adapters_base_replaces_that_of_a_preset(key, tmp_path):
    save_adapter("llama", tmp_path)
    command = ["+exp=chat_lora", *RUN, f"{key}={tmp_path}/adapter", f"run_dir={tmp_path}/run"]
    command += ["data.builtin_text=true", "data.packing=stream", "train.steps=2"]
    assert main([*command, "train.stop_at=1"]) == 0
    assert main(command) == 0
    manifest = json.loads((last_checkpoint(tmp_path / "run") / "manifest.json").read_text())
    assert (manifest["step"], manifest["base"]["pretrained"]) == (2, f"{tmp_path}/base")


@pytest.mark.parametrize("key", ["model.pretrained", "checkpoint.load"])
def test_an_adapter_from_the_environment_is_shared_alike_under_any_key(key, tmp_path, monkeypatch):
    save_adapter("llama", tmp_path)
    monkeypatch.setenv("ADAPTER", f"{tmp_path}/adapter")

    def shared(key):
        command = [*RUN, key + "=${oc.env:ADAPTER}", "train.steps=1", f"run_dir={tmp_path}/{key}"]
        assert main(command) == 0
        manifest = json.loads((last_checkpoint(tmp_path / key) / "manifest.json").read_text())
        return PublicView(manifest["config"]).values | {"run_dir": None}

    values = shared(key)
    assert values["model.lora.adapter"] == "${oc.env:ADAPTER}"
    assert (values["model.pretrained"], values["checkpoint.load"]) == (f"{tmp_path}/base", None)
    assert f"{tmp_path}/adapter" not in str(values)
    assert values == shared("model.lora.adapter")


def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, capfd):
    save_adapter("llama", tmp_path)
    command = ("task=eval", f"model.lora.adapter={tmp_path}/adapter", *RUN)
    assert "model.lora.rank=3" in refusal(capfd, *command, "model.lora.rank=4")

    file = tmp_path / "adapter/adapter_config.json"
    fields = json.loads(file.read_text())
    for name, value in {
        "lora_bias": True,
        "init_lora_weights": "pissa",
        "an_option_of_next_year": 1,
    }.items():
        file.write_text(json.dumps(fields | {name: value}))
        assert f"{name}={json.dumps(value)}" in refusal(capfd, *command)
    file.write_text(json.dumps(fields | {"r": 4}))
    assert "lora_A.weight has shape [3, 32]" in refusal(capfd, *command)

    file.write_text(json.dumps(fields | {"use_dora": True}))
    assert "lacks the magnitude" in refusal(capfd, *command)
    file.write_text(json.dumps(fields | {"rank_pattern": {"(": 2}}))
    assert "rank_pattern is invalid" in refusal(capfd, *command)

    file.write_text(json.dumps(fields))
    weights = file.with_name("adapter_model.safetensors")
    save_file(load_file(weights) | {"base_model.model.score.weight": torch.ones(1)}, weights)
    assert "no place for its base_model.model.score.weight" in refusal(capfd, *command)
