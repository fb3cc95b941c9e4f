"""A published adapter gives the model that `peft` makes of it, or is refused."""

import json
import shutil

import peft
import pytest
import transformers
from safetensors.torch import load_file, save_file

from runner.__main__ import main
from tests.support import assert_same_run, last_checkpoint, metrics, refusal, theirs
from tests.support.adapters import (
    RUN,
    assert_close,
    export,
    logits,
    our_logits,
    save_adapter,
    save_base,
)
from tests.support.hub import NAME, OLD

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LINEARS = {"target_modules": ["q_proj", "down_proj"]}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.down_proj": 11}}
# "llama" is tied, and "llama_biased" is not.
PUBLISHED = {
    "saved head": ("llama", LINEARS | {"modules_to_save": ["lm_head"]}),
    "saved embedding and norms": (
        "llama",
        LINEARS | {"modules_to_save": ["embed_tokens", "input_layernorm"]},
    ),
    "saved and tied": (
        "llama",
        LINEARS | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "grown vocabulary": ("llama", LINEARS | {"vocabulary": 370, "trainable_token_indices": [3]}),
    "shrunk vocabulary": ("llama_biased", LINEARS | {"vocabulary": 300}),
    "patterns": ("llama", LINEARS | PATTERNS | {"use_rslora": True}),
    "biases": ("llama_biased", LINEARS | {"bias": "all"}),
    "lora on the embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "dora": ("llama", TABLES | {"use_dora": True}),
    "dora, transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "dora, fused by head": (
        "gpt_neox",
        {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]},
    ),
    "token rows, tied": ("llama", LINEARS | {"trainable_token_indices": [101, 3]}),
    "token rows, untied": ("llama_biased", LINEARS | {"trainable_token_indices": [101, 3]}),
    "other rows in the head": (
        "llama",
        LINEARS | {"trainable_token_indices": {"embed_tokens": [101, 3], "lm_head": [32]}},
    ),
}


@pytest.fixture
def commits():
    return {}


@pytest.fixture
def base(tmp_path):
    return save_base("llama", tmp_path / "base")


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_loads_and_exports_as_the_model_in_peft(name, tmp_path):
    kind, options = PUBLISHED[name]
    base, adapter = save_base(kind, tmp_path / "base"), tmp_path / "adapter"
    expected = logits(save_adapter(base, adapter, **options))
    assert_close(our_logits(adapter), expected)
    merged = export(tmp_path / "merged", f"model.lora.adapter={adapter}")
    assert_close(logits(theirs.load(merged)), expected)


def test_training_on_a_merged_adapter_outlives_its_folder_and_changes_layout(base, tmp_path, capfd):
    options = TABLES | {"vocabulary": 800, "use_dora": True}  # one tp rank has only new rows
    save_adapter(base, adapter := tmp_path / "adapter", **options)
    command = [*RUN, "train.steps=3", "optim.lr=0.01", f"model.lora.adapter={adapter}"]
    assert main([*command, f"run_dir={tmp_path}/whole"]) == 0
    run = tmp_path / "parts"
    assert main([*command, f"run_dir={run}", "train.stop_at=1", "parallel.tp=2"]) == 0
    shutil.rmtree(adapter)
    assert main([*command, f"run_dir={run}"]) == 0
    assert_same_run(metrics(run)[-1:], metrics(tmp_path / "whole")[-1:])
    assert json.loads((last_checkpoint(run) / "manifest.json").read_text())["format_version"] == 4

    to_peft = ("task=export", "export.format=peft", f"export.out={tmp_path}/out")
    assert "is merged into the base" in refusal(capfd, *to_peft, f"checkpoint.load={run}")


def test_an_adapter_in_a_models_folder_is_applied_to_that_model(base, tmp_path, capfd):
    save_adapter(other := save_base("llama", tmp_path / "other"), base, **LINEARS)
    shutil.rmtree(other)
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(base))
    assert_close(our_logits(base), expected)
    merged = export(tmp_path / "merged", f"model.pretrained={base}")
    assert_close(logits(theirs.load(merged)), expected)

    run = (*RUN, "train.steps=2", "optim.lr=0.05", "model.lora.tokens=[101]")
    assert main([*run, f"model.pretrained={base}", f"run_dir={tmp_path}/run"]) == 0
    further = export(tmp_path / "out", f"checkpoint.load={tmp_path}/run", "export.format=peft")
    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(further)
    assert_close(our_logits(further), logits(in_peft))

    save_adapter(merged, second := tmp_path / "second", target_modules=["v_proj"])
    both = (f"model.lora.adapter={second}", f"model.pretrained={base}")
    assert "holds an adapter of other modules" in refusal(capfd, "task=eval", *both)


@pytest.mark.parametrize("key", ["model.lora.adapter", "model.pretrained"])
def test_an_adapter_comes_from_the_hub(key, base, hub, tmp_path):
    expected = logits(save_adapter(base, tmp_path / "adapter", **LINEARS))
    hub.commits[OLD] = tmp_path / "adapter"
    merged = export(tmp_path / "merged", f"{key}={NAME}")
    assert_close(logits(theirs.load(merged)), expected)


def test_an_adapters_own_tokenizer_goes_into_the_export(base, tmp_path):
    save_adapter(base, adapter := tmp_path / "adapter", **LINEARS)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|over|>{% endfor %}"
    own = transformers.AutoTokenizer.from_pretrained(base, split_special_tokens=False)
    own.add_special_tokens({"eos_token": "<|over|>"})
    own.chat_template = template
    own.save_pretrained(adapter)

    merged = export(tmp_path / "merged", f"model.lora.adapter={adapter}")
    exported = transformers.AutoTokenizer.from_pretrained(merged)
    assert (exported.chat_template, exported.eos_token) == (template, "<|over|>")
    assert own.eos_token_id in transformers.GenerationConfig.from_pretrained(merged).eos_token_id


def test_another_base_is_refused_unless_the_user_vouches_for_it(base, tmp_path, capfd):
    expected = logits(save_adapter(base, foreign := tmp_path / "foreign", **LINEARS))
    ours = export(tmp_path / "ours", f"model.lora.adapter={foreign}", "export.format=peft")
    copy, other = (shutil.copytree(base, tmp_path / name) for name in ("copy", "other"))
    tensors = load_file(other / "model.safetensors")
    tensors["model.norm.weight"] *= 2
    save_file(tensors, other / "model.safetensors", {"format": "pt"})

    def on(adapter, place):
        return "task=eval", *RUN, f"model.lora.adapter={adapter}", f"model.pretrained={place}"

    for adapter in (foreign, ours):
        assert_close(our_logits(adapter, f"model.pretrained={copy}"), expected)
        message = refusal(capfd, *on(adapter, other))
        assert f"{other} is another base" in message and "model.lora.base" in message
    assert_close(our_logits(foreign, f"model.lora.base={other}"), 2 * expected)

    (tmp_path / "moved").mkdir()
    moved = base.rename(tmp_path / "moved/base")  # now only a name or a fingerprint can tell
    assert_close(our_logits(foreign, f"model.pretrained={moved}"), expected)
    assert_close(our_logits(ours, f"model.pretrained={copy}"), expected)
    assert "was made for" in refusal(capfd, *on(foreign, other))


def test_stretched_rope_is_not_exported_as_an_adapter(base, tmp_path, capfd):
    run = (*RUN, "train.steps=1", "model.lora.rank=2", "model.rope.scaling=linear")
    run += ("model.rope.factor=2", f"model.pretrained={base}", f"run_dir={tmp_path}/run")
    assert main(run) == 0
    to_peft = ("task=export", "export.format=peft", f"export.out={tmp_path}/out")
    assert "RoPE scaling" in refusal(capfd, *to_peft, f"checkpoint.load={tmp_path}/run")
    assert not (tmp_path / "out").exists()


def test_an_adapters_dropout_applies_to_further_training(base, tmp_path):
    save_adapter(base, tmp_path / "adapter", **LINEARS, lora_dropout=0.5)
    command = [*RUN, "train.steps=1", f"model.lora.adapter={tmp_path}/adapter"]
    assert main([*command, f"run_dir={tmp_path}/with"]) == 0
    assert main([*command, f"run_dir={tmp_path}/without", "model.lora.dropout=0"]) == 0
    assert metrics(tmp_path / "with")[0]["train/loss"] != pytest.approx(
        metrics(tmp_path / "without")[0]["train/loss"], rel=1e-4
    )
    out = export(tmp_path / "out", f"checkpoint.load={tmp_path}/with", "export.format=peft")
    assert json.loads((out / "adapter_config.json").read_text())["lora_dropout"] == 0.5
