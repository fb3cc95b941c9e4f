"""Models that run their own class of `transformers`, against that class in plain PyTorch."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from runner import api
from runner.__main__ import main
from tests.support import any_architecture as plain
from tests.support import assert_same_run, metrics, on_ranks
from tests.support.jobs import most_gathered, pretrained_job

FSDP = ("ddp=fsdp", "parallel.dp=2")
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [5.0] * 8,
    "original_max_position_embeddings": 16,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(model_type, **fields):
        if (key := (model_type, repr(fields))) not in folders:
            folders[key] = plain.save_tiny_model(model_type, tmp_path_factory.mktemp("m"), **fields)
        return folders[key]

    return folder_of


def run(run_dir, *overrides):
    assert main([*overrides, f"run_dir={run_dir}"]) == 0
    return metrics(run_dir)


def exported(run_dir, *overrides):
    out = run_dir.with_name(f"{run_dir.name}-export")
    assert main(["task=export", f"checkpoint.load={run_dir}", f"export.out={out}", *overrides]) == 0
    return out


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("phi3", FSDP),  # fused projections
        ("gpt_oss", (*FSDP, "train.recompute=true")),  # sinks, and stacks of experts
        ("qwen3_next", FSDP),  # a recurrence that leaks, and experts that its files store apart
        ("gemma2", ("parallel.tp=2", "train.recompute=selective")),  # capped, scaled and tied
        ("gptj", ("optim.zero=true", "parallel.dp=2")),  # a head with a bias
        ("granite", ()),
        ("cohere", ()),
        ("bart", ()),  # its loss doesn't shift the labels, and it ignores `position_ids`
        ("falcon", ()),
    ],
)
def test_two_steps_on_packed_documents_equal_plain_training(saved, tmp_path, model_type, overrides):
    fields = {"granite": {"logits_scaling": 3.0}, "gemma2": {"final_logit_softcapping": 2.0}}
    folder = saved(model_type, **fields.get(model_type, {}))
    rows = run(tmp_path / "run", *plain.overrides(folder), *overrides)
    assert plain.largest_difference(rows, exported(tmp_path / "run"), folder) < 1e-5


def test_llama_4_keeps_long_rows_apart_as_it_sharpens_attention_by_the_place(saved, tmp_path):
    folder = saved("llama4_text", floor_scale=12, attn_scale=2.0, no_rope_layers=[0] * 4)
    rows = run(tmp_path / "run", *plain.overrides(folder))
    assert plain.largest_difference(rows, exported(tmp_path / "run"), folder) < 1e-5


def test_weight_decay_spares_what_text_never_reaches_and_what_is_like_a_bias(saved, tmp_path):
    for model_type, spared in {"bart": "encoder_attn", "mamba": "A_log"}.items():
        folder, run_dir = saved(model_type), tmp_path / model_type
        run(run_dir, *plain.overrides(folder), "optim.lr=1e-6", "optim.weight_decay=1e5")
        before, after = (
            dict(plain.load(f).named_parameters()) for f in (folder, exported(run_dir))
        )
        matrices = [name for name in before if before[name].dim() == 2]
        kept = {name for name in matrices if after[name].norm() > 0.99 * before[name].norm()}
        assert kept == {name for name in matrices if spared in name} != set()


def test_both_of_gemma_4s_tables_grow_with_the_vocabulary(saved, tmp_path):
    run(tmp_path / "run", *plain.overrides(saved("gemma4_text")), "model.vocab_size=320")
    tokens = torch.arange(300, 320)[None]
    theirs = plain.load(exported(tmp_path / "run"))(tokens).logits
    torch.testing.assert_close(api.load(tmp_path / "run").model(tokens), theirs)


def test_a_family_that_cannot_reproduce_a_config_leaves_it_to_transformers(saved):
    folder = saved("llama", attention_bias=True)  # without biases in the MLP
    loaded, tokens = api.load(folder, ["data.tokenizer=byte"]), torch.arange(20)[None]
    assert loaded.config.model.name == "transformers"
    torch.testing.assert_close(loaded.model(tokens), plain.load(folder)(tokens).logits)
    assert api.load(saved("llama"), ["data.tokenizer=byte"]).config.model.name == "llama"


def test_dropout_is_off(saved, tmp_path):
    with_dropout = saved("phi3", resid_pdrop=0.5, attention_dropout=0.5)
    rows = run(tmp_path / "run", *plain.overrides(with_dropout, packed=False))
    losses = [loss for loss, _ in plain.train_plainly(plain.load(saved("phi3")), packed=False)]
    assert [row["train/loss"] for row in rows] == pytest.approx(losses, rel=1e-5)


def test_a_run_with_muon_continues_on_other_layouts(saved, tmp_path):
    command = [f"model.pretrained={saved('qwen2_moe')}", "data.tokenizer=byte", "data.seq_len=16"]
    command += ["optim.name=muon", "train.global_batch=4", "schedule.name=constant"]
    command += ["schedule.warmup_steps=0", "data.split=[1,0,0]", "device=cpu"]
    expected = run(tmp_path / "whole", *command, "train.steps=3")
    run(tmp_path / "moved", *command, "train.steps=1", *FSDP)
    run(tmp_path / "moved", "train.steps=2", "parallel.tp=2")
    moved = run(tmp_path / "moved", "train.steps=3", "parallel.tp=1")
    assert_same_run(moved, expected)


def test_an_exact_run_has_the_same_bits_at_any_dp(saved, tmp_path):
    command = [*plain.overrides(saved("granitemoe")), "train.exact=true", "train.micro_batch=1"]
    expected = run(tmp_path / "one", *command)
    assert run(tmp_path / "three", *command, "ddp=fsdp", "parallel.dp=3") == expected


def test_lora_trains_and_peft_reads_it_and_back(saved, tmp_path):
    folder, tokens = saved("phi3"), torch.arange(30, 50)[None]
    lora = ["model.lora.rank=2", "model.lora.tokens=[31,40]", "model.lora.dropout=0.1"]
    run(tmp_path / "run", *plain.overrides(folder), *lora, *FSDP)
    ours = api.load(tmp_path / "run").model(tokens)
    assert (ours - plain.load(folder)(tokens).logits).abs().max() > 1e-2
    adapter = exported(tmp_path / "run", "export.format=peft")
    theirs = peft.PeftModel.from_pretrained(plain.load(folder), adapter).eval()
    torch.testing.assert_close(ours, theirs(tokens).logits)
    again = api.load(folder, [f"model.lora.adapter={adapter}", "data.tokenizer=byte"])
    torch.testing.assert_close(again.model(tokens), ours)


def test_a_balancing_loss_that_the_config_asks_for_is_that_of_each_sample(saved, tmp_path):
    folder = saved("olmoe", output_router_logits=True, router_aux_loss_coef=0.5)
    rows = run(tmp_path / "run", *plain.overrides(folder, packed=False))
    model, samples = plain.load(folder), list(plain.samples(packed=False))[: plain.BATCH]
    count = sum((sample["labels"] != -100).sum() for sample in samples)
    for sample in samples:
        tokens, labels = (torch.tensor(sample[name]) for name in ("tokens", "labels"))
        output, valid = model(tokens[None]), labels != -100
        balance = transformers.models.olmoe.modeling_olmoe.load_balancing_loss_func(
            output.router_logits, 4, 2, valid[None]
        )
        entropy = torch.nn.functional.cross_entropy(output.logits[0], labels)
        ((entropy + 0.5 * balance) * valid.sum() / count).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert rows[0]["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)


def test_fsdp_gathers_two_blocks_at_a_time(saved):
    folder = saved("phi3", num_hidden_layers=12)
    job = pretrained_job(
        folder,
        "task=train",
        "data.tokenizer=byte",
        "ddp.name=fsdp",
        "parallel.dp=2",
        "train.global_batch=12",
    )
    assert max(on_ranks(most_gathered, job.config, job)) < 2.2 / 12


@pytest.mark.parametrize(
    ("model_type", "fields", "most_tokens_in_a_pass"),
    [
        ("gemma2", {}, 3 * 25),  # windows that are shorter than the prompts
        ("bloom", {}, 3 * 25),
        ("qwen3_next", {}, 25),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}, 25),
    ],
)
def test_greedy_text_of_unequal_prompts(saved, model_type, fields, most_tokens_in_a_pass):
    folder = saved(model_type, **fields)
    loaded = api.load(folder, ["data.tokenizer=byte", "model.max_positions=64"])
    prompts, sizes = ["A prompt of 25 characters", "Hi", "Twelve chars"], []
    loaded.model.embedding.tokens.register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
    found = loaded.generate(prompts, max_tokens=8, temperature=0, generation_config=False)
    model = plain.load(folder)
    expected = [plain.greedy(model, prompt.encode(), 8) for prompt in prompts]
    assert found == [loaded.tokenizer.decode(tokens) for tokens in expected]
    assert max(sizes) == most_tokens_in_a_pass and sizes[-1] <= len(prompts)  # so it has a cache


@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v2", "gemma2", "roberta"])
def test_an_export_in_the_files_dtype_has_their_bits(saved, tmp_path, model_type):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(model_type), dtype="bfloat16")
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    command = [f"model.pretrained={tmp_path / 'in'}", "data.tokenizer=byte", "export.dtype=bf16"]
    assert main(["task=export", *command, f"export.out={tmp_path / 'out'}"]) == 0
    before, after = (
        {name: x for file in path.glob("*.safetensors") for name, x in load_file(file).items()}
        for path in (tmp_path / "in", tmp_path / "out")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_vision_tower_is_kept_as_it_came(saved, tmp_path):
    folder = saved("got_ocr2")
    run(tmp_path / "run", *plain.overrides(folder), "optim.weight_decay=0.5")
    before, after = (
        dict(plain.load(f).named_parameters()) for f in (folder, exported(tmp_path / "run"))
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name}


def test_an_untied_head_in_the_files_wins_over_the_config(saved, tmp_path):
    plain.load(saved("phi3")).save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"tie_word_embeddings": True}))
    tokens = torch.arange(20)[None]
    found = api.load(tmp_path, ["data.tokenizer=byte"]).model(tokens)
    torch.testing.assert_close(found, plain.load(saved("phi3"))(tokens).logits)
