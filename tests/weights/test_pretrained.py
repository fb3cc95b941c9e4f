"""What `model.pretrained` brings, what outranks it, and what it refuses."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from runner.__main__ import main
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import model_from
from runner.tokenizers.tokenizer import byte_tokenizer, char_tokenizer
from tests.support import metrics, refusal, theirs
from tests.support.generation import generate, tokens_of

QUICK = ("train.steps=2", "train.global_batch=2", "eval.batches=1", "device=cpu")


def edited(folder, kind, fields=None, change=lambda tensors: None):
    theirs.save_random(kind, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | (fields or {})))
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return f"model.pretrained={folder}"


def test_it_replaces_the_default_model_and_is_not_needed_once_there_is_a_checkpoint(tmp_path):
    source = theirs.save_random("llama", tmp_path / "café model")
    char_tokenizer("abcdefghijklmnopqrstuvwxyz ").save(source)
    command = [*QUICK, f"model.pretrained={source}", f"run_dir={tmp_path / 'run'}"]
    assert main([*command, "train.stop_at=1"]) == 0
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["model"]["name"], config["model"]["hidden"]) == ("llama", 32)
    assert config["data"]["tokenizer"] == str(source)
    shutil.rmtree(source)
    assert main(command) == 0
    assert len(metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("model.hidden=64", "has model.hidden=32"),
        ("model=t5", "has model.name=gpt"),
        ("model.moe.experts=4", "has model.moe.experts=0"),
        ("data.seq_len=64", "try data.seq_len=32"),
        ("data.tokenizer=byte", "gives other ids"),
        ("parallel.tp=3", "try parallel.tp=2 or 4"),
    ],
)
def test_a_typed_key_that_conflicts_is_refused(typed, said, tmp_path, capfd):
    source = theirs.save_random("gpt2", tmp_path / "model")
    char_tokenizer("abc").save(source)
    assert said in refusal(capfd, f"model.pretrained={source}", f"run_dir={tmp_path}/run", typed)


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("gpt2", "model_type", "bert"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "quick_gelu"),
        ("gpt2", "n_layer", "six"),
        ("gpt2", "auto_map", {"AutoModel": "custom.Model"}),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 4}),
        ("llama", "mlp_bias", True),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "rope_scaling", {"type": "linear"}),
        ("llama", "is_causal", False),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mixtral", "router_aux_loss_coef", "high"),
        ("mistral", "layer_types", ["full_attention"]),
        ("qwen2", "rope_scaling", {"type": "yarn", "factor": 4, "truncate": False}),
        ("qwen2", "layer_types", ["linear_attention"] * 32),
        ("qwen3", "layer_types", ["sliding_attention"] * 32),
        ("qwen3", "attention_bias", True),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("olmo2", "partial_rotary_factor", 0.5),
        ("gemma3_text", "attn_logit_softcapping", 50),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", {"sliding_attention": {"rope_type": "yarn"}}),
        ("gpt_neox", "attention_bias", False),
        ("t5", "feed_forward_proj", "gated-mish"),
        ("t5", "decoder_start_token_id", 3),
    ],
)
def test_a_family_names_the_field_that_it_cannot_reproduce(kind, field, value):
    with pytest.raises(MismatchError, match=f"^{field}"):
        model_from({"model_type": kind, field: value})


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("gpt2", "model_type", "vit"),
        ("gpt2", "n_layer", "six"),
        ("gpt2", "auto_map", {"AutoModel": "custom.Model"}),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "rope_scaling", {"type": "linear"}),
        ("t5", "feed_forward_proj", "gated-mish"),
    ],
)
def test_a_config_that_the_fallback_cannot_take_either_is_refused_by_its_field(
    kind, field, value, tmp_path, capfd
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, field: value}))
    assert f"config.json, {field}" in refusal(capfd, f"model.pretrained={tmp_path}")


def test_a_refusal_says_why_a_known_type_is_not_built_in(tmp_path, capfd):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "mlp_bias": True}))
    message = refusal(capfd, f"model.pretrained={tmp_path}", "data.tokenizer=byte", "parallel.pp=2")
    assert "its mlp_bias is true" in message and "doesn't support parallel.pp=2" in message


@pytest.mark.parametrize(
    ("fields", "change", "said"),
    [
        ({}, lambda t: t.pop("transformer.ln_f.bias"), "lack transformer.ln_f.bias"),
        ({"n_layer": 1}, lambda t: None, "no place for its h.1."),
        ({"n_inner": 64}, lambda t: None, "has shape [32, 128], but its config makes it [32, 64]"),
        ({}, lambda t: t.update({"transformer.ln_f.bias": torch.ones(32).char()}), "quantized"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_refused(fields, change, said, tmp_path, capfd):
    source = edited(tmp_path / "model", "gpt2", fields, change)
    assert said in refusal(capfd, "task=export", source, f"export.out={tmp_path / 'out'}")


def test_weights_without_a_prefix_and_tied_under_the_heads_name_are_found(tmp_path):
    def as_others_save(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors |= {"lm_head.weight": tensors.pop("wte.weight"), "h.0.attn.bias": torch.ones(1)}

    source = edited(tmp_path / "model", "gpt2", change=as_others_save)
    assert main(["task=export", source, f"export.out={tmp_path / 'out'}"]) == 0
    expected = load_file(theirs.save_random("gpt2", tmp_path / "plain") / "model.safetensors")
    torch.testing.assert_close(
        load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("shift", [0, 1], ids=["equal", "one row differs"])
def test_a_stored_head_is_tied_only_where_transformers_ties_it(shift, tmp_path):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1] += shift

    source = edited(tmp_path / "model", "llama", change=store_head)
    assert main(["task=export", source, f"export.out={tmp_path / 'out'}"]) == 0
    before, after = theirs.load(tmp_path / "model"), theirs.load(tmp_path / "out")
    assert after.config.tie_word_embeddings == (not shift)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(after(tokens).logits, before(tokens).logits, rtol=0, atol=0)


def test_a_t5_that_says_tied_and_has_its_own_head_is_refused(tmp_path, capfd):
    head = {"lm_head.weight": torch.ones(361, 32)}
    source = edited(tmp_path / "model", "t5", change=lambda tensors: tensors.update(head))
    assert "tie_word_embeddings" in refusal(
        capfd, "task=export", source, f"export.out={tmp_path}/o"
    )


@pytest.mark.parametrize(("kind", "weight"), [("mixtral", 0.0), ("qwen3_moe", 0.02)])
def test_the_balancing_weight_comes_with_the_model_and_leaves_with_it(kind, weight, tmp_path):
    source = edited(tmp_path / "model", kind, {"router_aux_loss_coef": weight})
    assert main([*QUICK, source, f"run_dir={tmp_path}/run"]) == 0
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert config["model"]["moe"]["balance_weight"] == 2 * weight
    for out, start in {"direct": source, "trained": f"checkpoint.load={tmp_path}/run"}.items():
        assert main(["task=export", start, f"export.out={tmp_path / out}"]) == 0
        assert theirs.load(tmp_path / out).config.router_aux_loss_coef == weight


def test_the_balancing_loss_weighs_what_it_does_in_transformers(tmp_path):
    """For one sequence and one layer, where the two average alike."""
    config = transformers.MixtralConfig(
        **theirs.LLAMA | {"num_hidden_layers": 1, "num_experts_per_tok": 3},
        router_aux_loss_coef=0.5,
        initializer_range=0.3,
    )
    (model := transformers.MixtralForCausalLM(config)).save_pretrained(tmp_path / "model")
    byte_tokenizer().save(tmp_path / "model")
    (tmp_path / "a.txt").write_text(text := "one sequence of text")
    command = [f"model.pretrained={tmp_path}/model", f"run_dir={tmp_path}/run", "device=cpu"]
    command += [f"data.path={tmp_path}/a.txt", "data.split=[1,0,0]", f"data.seq_len={len(text)}"]
    assert main([*command, "train.steps=1", "train.global_batch=1"]) == 0
    ours = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["moe"]
    found = ours["balance_weight"] * metrics(tmp_path / "run")[0]["moe/balance_loss"]
    loss = model(torch.tensor([list(text.encode())]), output_router_logits=True).aux_loss
    assert found == pytest.approx(0.5 * loss.item(), rel=1e-5)


def test_yarn_that_was_added_to_a_config_lengthens_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    source = edited(
        tmp_path / "model", "llama_3", {"max_position_embeddings": 16, "rope_scaling": yarn}
    )
    prompt = "a prompt of more than the sixteen original positions"
    rows = generate(tmp_path, source, [prompt], "generate.top_k=1", "generate.max_tokens=4")
    tokens = torch.tensor([list(prompt.encode())])
    greedy = {"max_new_tokens": 4, "suppress_tokens": list(range(257, theirs.VOCABULARY))}
    expected = theirs.load(tmp_path / "model").generate(tokens, **greedy)
    assert tokens_of(rows) == [expected[0, len(prompt) :].tolist()]


def test_a_model_without_a_tokenizer_needs_one_named(tmp_path, capfd):
    source = theirs.save_random("llama", tmp_path / "model")
    for file in source.glob("tokenizer*"):
        file.unlink()
    command = *QUICK, f"model.pretrained={source}", f"run_dir={tmp_path}/run"
    assert "set data.tokenizer" in refusal(capfd, *command)
    assert main([*command, "data.tokenizer=byte"]) == 0


def test_missing_cut_and_pickled_files_are_refused(tmp_path, capfd):
    command = f"model.pretrained={tmp_path}/model", f"run_dir={tmp_path}/run"
    assert "no such folder" in refusal(capfd, *command)
    weights = theirs.save_random("gpt2", tmp_path / "model") / "model.safetensors"
    weights.with_name("tokenizer.json").rename(tmp_path / "aside")
    weights.with_name("vocab.json").touch()
    assert "older format" in refusal(capfd, *command)
    (tmp_path / "aside").rename(weights.with_name("tokenizer.json"))
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "can't be read" in refusal(capfd, *command)
    weights.rename(weights.with_name("pytorch_model.bin"))
    assert "Pickled weights" in refusal(capfd, *command)
