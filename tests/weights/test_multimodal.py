"""The text part of a multimodal folder is the model that `transformers` runs on text alone."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from runner.__main__ import main
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import model_from
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import open_repository
from tests.support import theirs
from tests.support.adapters import RUN, assert_close, logits, our_logits
from tests.support.exports import assert_bit_equal, export, tensors_in

VISION = {"hidden_size": 8, "intermediate_size": 8}
FOLDERS = {
    "gemma3": {
        "text_config": theirs.MODELS["gemma3"][1],
        "vision_config": VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": theirs.QWEN3_5 | {"eos_token_id": 200},
        "vision_config": VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4},
    },
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for kind, fields in FOLDERS.items():
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(fields))
        model = transformers.AutoModelForImageTextToText.from_config(config)
        found[kind] = theirs.save_randomized(model, tmp_path_factory.mktemp(kind))
    weights = found["qwen3_5"] / "model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": torch.ones(2, 2)}, weights, {"format": "pt"})
    return found


def whole_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()


@pytest.mark.parametrize(
    ("kind", "prefix", "left_out"),
    [
        ("gemma3", "language_model.model.", "multi_modal_projector.*, vision_tower.*"),
        ("qwen3_5", "model.language_model.", "mtp.*, visual.*"),
    ],
)
def test_an_export_is_the_text_model(kind, prefix, left_out, folders, tmp_path, capfd):
    out = export(tmp_path / "out", f"model.pretrained={folders[kind]}")
    assert capfd.readouterr().out.count(f"tensors are left out: {left_out}\n") == 1
    stored = tensors_in(folders[kind]).items()
    text = {n.replace(prefix, "model."): t for n, t in stored if n.startswith((prefix, "lm_head"))}
    assert_bit_equal(tensors_in(out), text)
    expected = logits(whole_model(folders[kind]))
    assert_close(logits(theirs.load(out)), expected)
    assert_close(our_logits(folders[kind]), expected)


@pytest.mark.fast
def test_gemmas_tensors_may_have_the_names_of_its_modules(folders, tmp_path):
    model = whole_model(shutil.copytree(folders["gemma3"], tmp_path / "model"))
    tensors = {name: t.clone() for name, t in model.state_dict().items()}
    assert "model.language_model.norm.weight" in tensors
    expected = logits(model)
    save_file(tensors, tmp_path / "renamed")
    (tmp_path / "renamed").replace(tmp_path / "model" / "model.safetensors")
    assert_close(our_logits(tmp_path / "model"), expected)


@pytest.mark.fast
def test_a_sparse_text_config_has_the_defaults_of_transformers():
    text = {"hidden_size": 64, "num_hidden_layers": 7, "sliding_window": 32}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    for kind in FOLDERS:
        config = transformers.AutoConfig.for_model(kind, text_config=copy.deepcopy(text))
        sparse = model_from({"model_type": kind, "text_config": text})
        assert sparse == model_from(json.loads(config.text_config.to_json_string(use_diff=False)))
        assert (sparse.rope.factor, sparse.tied) == (8, config.tie_word_embeddings)


@pytest.mark.fast
def test_the_top_level_says_whether_the_head_is_tied_and_the_weights_quantized():
    fields = {"model_type": "qwen3_5", "text_config": {"tie_word_embeddings": True}}
    assert model_from(fields).tied
    assert not model_from(fields | {"tie_word_embeddings": False}).tied
    assert model_from(fields | {"text_config": {}, "tie_word_embeddings": True}).tied
    with pytest.raises(MismatchError, match="quantization_config"):
        model_from(fields | {"quantization_config": {"bits": 4}})


@pytest.mark.fast
def test_end_tokens_come_from_the_text_config_unless_the_top_level_has_them(tmp_path):
    for top, expected in ((None, [7]), ([1, 106], [1, 106])):
        fields = {"eos_token_id": top, "text_config": {"eos_token_id": 7}}
        (tmp_path / "config.json").write_text(json.dumps(fields))
        assert GenerationConfig.read(open_repository(str(tmp_path))).end_ids == expected


@pytest.mark.fast
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("kind", FOLDERS)
def test_an_adapter_of_the_whole_model_loads_without_its_vision_part(
    kind, use_dora, folders, tmp_path
):
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "use_dora": use_dora}
    model = peft.get_peft_model(whole_model(folders[kind]), peft.LoraConfig(r=2, **options))
    model.save_pretrained(tmp_path)
    assert any(".vis" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert_close(our_logits(tmp_path), logits(model))


@pytest.mark.parametrize("kind", FOLDERS)
def test_peft_loads_an_exported_adapter_onto_the_multimodal_base(kind, folders, tmp_path):
    lora = "model.lora.rank=2", "model.lora.tokens=[3,101]", "model.lora.targets=['*.key','*_gate']"
    lora = lora if kind == "qwen3_5" else lora[:2]
    keys = f"model.pretrained={folders[kind]}", *RUN, *lora, "train.steps=2", "optim.lr=0.05"
    assert main([f"run_dir={tmp_path / 'run'}", *keys, "schedule.warmup_steps=0"]) == 0
    out = export(tmp_path / "out", f"checkpoint.load={tmp_path / 'run'}", "export.format=peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(folders[kind])
    before, expected = logits(base), our_logits(tmp_path / "run")
    assert (before - expected).abs().max() > 0.1
    assert_close(logits(peft.PeftModel.from_pretrained(base, out)), expected)
    assert_close(our_logits(out), expected)
