"""What the fallback refuses, and that it runs no code from a folder."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from runner import api
from tests.support import any_architecture as plain
from tests.support import refusal


@pytest.fixture
def phi3(tmp_path):
    return plain.save_tiny_model("phi3", tmp_path / "phi3")


@pytest.fixture
def refused(capfd, tmp_path):
    def message(folder, *overrides):
        command = [*plain.overrides(folder), *overrides, f"run_dir={tmp_path / 'run'}"]
        return " ".join(refusal(capfd, *command).split())

    return message


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_what_its_forward_cannot_do_is_refused_with_the_reason(phi3, refused):
    for overrides, reason in {
        "parallel.pp=2": "can't be cut into stages",
        "parallel.cp=2": "needs whole sequences",
        "parallel.tp=2": "its plan has rowwise_split_input",
        "parallel.tp=2 train.exact=true": "across dp alone",
        "model.dropout=0.1": "evaluation mode",
        "data.reset_positions=false": "by their positions",
        "model.max_positions=100": "at most 64 positions",
        "model.activation=relu": "its own config and code",
        "task=plan": "without values",
    }.items():
        message = refused(phi3, *overrides.split())
        assert "Phi3ForCausalLM" in message and reason in message


@pytest.mark.parametrize(
    ("model_type", "fields", "overrides", "reason"),
    [
        (
            "bert",
            {"is_decoder": False},
            (),
            "BertLMHeadModel is refused: a position's logits depend",
        ),
        ("apertus", {}, ("parallel.tp=2",), "in the gradient of its mlp.act_fn.alpha_p"),
        ("opt", {}, ("model.lora.rank=2", "model.lora.dropout=0.1"), "try model.lora.dropout=0"),
        ("hrm_text", {}, ("ddp=fsdp", "parallel.dp=2"), "try ddp.keep_gathered=true"),
    ],
)
def test_a_model_that_fails_is_refused(tmp_path, refused, model_type, fields, overrides, reason):
    folder = plain.save_tiny_model(model_type, tmp_path / "model", **fields)
    assert reason in refused(folder, *overrides)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_a_loss_that_is_not_the_cross_entropy_is_refused(phi3, refused, monkeypatch):
    def smoothed(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:], label_smoothing=0.5)

    monkeypatch.setattr(transformers.Phi3ForCausalLM, "loss_function", staticmethod(smoothed))
    assert "Phi3ForCausalLM is refused: its own loss is" in refused(phi3)


def test_records_that_reach_each_other_in_any_row_are_refused(phi3, refused, monkeypatch):
    mlp = transformers.models.phi3.modeling_phi3.Phi3MLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x) + x[:, :1].mean(0))
    assert "for packed records differ from those for separate ones" in refused(phi3)


def test_a_leak_that_only_a_long_row_has_is_found(phi3, monkeypatch, capfd, tmp_path):
    mlp = transformers.models.phi3.modeling_phi3.Phi3MLP
    forward = mlp.forward

    def after_40(self, x):
        return forward(self, x) * (1 + (torch.arange(x.size(1)) >= 40)[:, None])

    monkeypatch.setattr(mlp, "forward", after_40)
    command = [f"model.pretrained={phi3}", "data.tokenizer=byte", "data.isolate_documents=true"]
    for length in (36, 64):
        api.run(
            [*command, f"data.seq_len={length}", "train.steps=1", f"run_dir={tmp_path}/{length}"]
        )
        assert ("a padded row of its own" in capfd.readouterr().err) == (length == 64)


def test_logits_that_are_neither_scaled_nor_capped_are_the_models_own(phi3, monkeypatch):
    modeling = transformers.models.phi3.modeling_phi3
    output = modeling.CausalLMOutputWithPast

    def clamped(loss, logits, **others):  # only far beyond what the check's text gives
        return output(loss=loss, logits=logits.clamp(max=50), **others)

    monkeypatch.setattr(modeling, "CausalLMOutputWithPast", clamped)
    loaded, tokens = api.load(phi3, ["data.tokenizer=byte"]), torch.arange(20)[None]
    with torch.no_grad():
        loaded.model.head.output.weight *= 1000
    assert loaded.model(tokens).max() == 50


def test_no_code_is_run_that_a_folder_names(phi3, refused, tmp_path):
    (phi3 / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    change_config(phi3, auto_map=code, attn_implementation="someone/kernel")
    loaded = api.load(phi3, ["data.tokenizer=byte"])
    assert "mine" not in loaded.config.model.transformers
    assert "someone" not in loaded.config.model.transformers
    change_config(phi3, model_type="mine")
    assert "The code that auto_map names is never run" in refused(phi3)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "vit"}, "no causal language model of transformers"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantized"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "limit"),
        ({"num_hidden_layers": 3}, "no place for its model.layers.3."),
        ({"num_hidden_layers": 5}, "model.layers.4."),
        ({"intermediate_size": 50}, "has shape [96, 64], but its config makes it [100, 64]"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(phi3, refused, fields, cause):
    change_config(phi3, **fields)
    assert cause in refused(phi3)


def test_a_missing_expert_is_refused(tmp_path, refused):
    folder = plain.save_tiny_model("qwen2_moe", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.down_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert "model.layers.1.mlp.experts.down_proj has shape [3, 64, 48]" in refused(folder)


def test_no_kernel_is_asked_of_the_hub():
    """In a new process, as GPT-Neo asks only when its module is first imported."""
    script = (
        "import kernels; asked = []; kernels.get_kernel = lambda *a, **k: asked.append(a)\n"
        "import runner.models.huggingface.conversion as conversion\n"
        "conversion.fallback_from({'model_type': 'gpt_neo'}); print(asked)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
