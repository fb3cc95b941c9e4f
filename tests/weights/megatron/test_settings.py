"""A model trains on as Megatron-LM ran it."""

import pytest
import yaml
from safetensors.torch import load_file

from runner.__main__ import main
from runner.config.schema import Config
from runner.weights.selection import source_at
from tests.support import metrics, refusal
from tests.support.megatron import edited, renamed

QUICK = ("data.tokenizer=byte", "device=cpu", "train.steps=2", "train.global_batch=2")
LEGACY_MLP = {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h"}


@pytest.mark.parametrize("resets", [True, False])
def test_documents_stay_isolated(written, resets, tmp_path):
    copy = edited(
        written / "gpt", tmp_path / "copy", reset_attention_mask=True, reset_position_ids=resets
    )
    (tmp_path / "a.jsonl").write_text('{"text": "short one"}\n' * 20)
    data = f"data.path={tmp_path}/a.jsonl", "data.split=[1,0,0]"

    def losses(name, source, *keys):
        command = f"checkpoint.load={source}", f"run_dir={tmp_path / name}"
        assert main([*QUICK, *data, *command, *keys]) == 0
        return [row["train/loss"] for row in metrics(tmp_path / name)]

    plain = written / "gpt/torch"
    typed = "data.isolate_documents=true", f"data.reset_positions={resets}"
    assert losses("kept", copy) == losses("typed", plain, *typed) != losses("plain", plain)


def test_positions_that_reset_alone_are_refused(written, tmp_path, capfd):
    copy = edited(written / "gpt", tmp_path / "copy", reset_position_ids=True)
    command = f"checkpoint.load={copy}", f"run_dir={tmp_path}/run"
    assert "without reset_attention_mask" in refusal(capfd, *QUICK, *command)


def test_biases_that_it_lacks_stay_zero(written, tmp_path, capfd):
    source = f"checkpoint.load={written / 'layer_norm/torch'}"
    assert main([*QUICK, source, f"run_dir={tmp_path}/run"]) == 0
    export = "task=export", "export.format=safetensors", f"export.out={tmp_path}/out"
    assert main([*export, f"checkpoint.load={tmp_path}/run"]) == 0
    tensors = load_file(tmp_path / "out/model.safetensors")
    biases = {name: bool(t.any()) for name, t in tensors.items() if name.endswith("bias")}
    assert biases == {name: "norm" in name for name in biases} and not all(biases.values())
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["train"]["freeze"]
    other = source, f"run_dir={tmp_path}/other", "train.freeze=embedding.*"
    assert "blocks.*.out.bias" in refusal(capfd, *QUICK, *other)
    assert main([*QUICK, *other, "model.lora.rank=2"]) == 0  # which freezes them


@pytest.mark.parametrize(("names", "activation"), [({}, "gelu"), (LEGACY_MLP, "gelu_tanh")])
def test_only_the_legacy_model_follows_openai_gelu(written, names, activation, tmp_path):
    def edit(state):
        del state["args"].use_legacy_models
        renamed(names)(state)

    copy = edited(
        written / "gpt", tmp_path / "copy", edit, openai_gelu=True, bias_gelu_fusion=False
    )
    assert source_at([str(copy)], "model").settings(Config())["model.activation"] == activation


def test_a_tokenizer_that_is_too_small_for_its_padding_is_refused(written, tmp_path, capfd):
    copy = edited(written / "gpt", tmp_path / "copy", make_vocab_size_divisible_by=8)
    command = *QUICK, f"checkpoint.load={copy}", f"run_dir={tmp_path}/run"
    assert "set model.vocab_size=257" in refusal(capfd, *command)
    assert main([*command, "model.vocab_size=257"]) == 0
