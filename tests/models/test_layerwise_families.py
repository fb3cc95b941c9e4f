"""DeepSeek-V3, OLMo 3 and SmolLM3 compute what `transformers` computes, and go back to it."""

import functools

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from runner.config.memory import least_weights
from runner.inference import engine
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.build import start_model
from runner.models.describe import whole_tensors
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import fields_of, model_from
from runner.weights.exporting import as_transformers_has_them
from tests.support import assemble, layerwise, on_ranks, theirs, tiny_config, train
from tests.support.exports import assert_bit_equal, export, tensors_in
from tests.support.jobs import gradients, job_of, logits, pretrained_job
from tests.support.layerwise import FULL, SLIDING, edit_config, save_random

LAYOUTS = ["", "parallel.tp=2 parallel.pp=2"]
PROMPTS = [[5], [*range(40, 59)], [9, 8, 7], [1, 2, 3, 4]]  # one of three chunks; the last alone
NEW_TOKENS = 10
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
SAMPLES = theirs.uneven_samples(encoder_decoder=False)


def greedy(mesh, job):
    codec = Codec.of(job.config.model, job.tokenizer)

    def complete(running):
        done = running.complete(completions(codec, PROMPTS, Options(NEW_TOKENS, top_k=1), 0))
        return [[score.token for score in completion.scores] for completion in done]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "PREFILL_TOKENS", 8)
        return with_engine(complete, start_model(job, mesh), codec, job.config, pack_weights=True)


def everything(mesh, config, jobs):
    return {
        kind: (
            logits(mesh, job.config, job, {"tokens": SAMPLES["tokens"]}),
            gradients(mesh, job.config, job, SAMPLES)[1],
            greedy(mesh, job),
        )
        for kind, job in jobs.items()
    }


def reference(source, folder):
    model = theirs.load(source, experts_implementation="eager").double()
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    options["suppress_tokens"] = [*range(257, model.config.vocab_size)]
    texts = [model.generate(torch.tensor([ids]), **options)[0, len(ids) :] for ids in PROMPTS]
    scores = model(torch.tensor(SAMPLES["tokens"])).logits.detach().float()
    theirs.mean_loss(model, SAMPLES).backward()
    grads = {n: g for n, g in theirs.saved_gradients(model, folder).items() if "e_score" not in n}
    return scores, grads, [text.tolist() for text in texts]


def assert_same_logits(job, model):
    tokens = np.arange(32).reshape(2, 16)
    (found,) = on_ranks(logits, job.config, job, {"tokens": tokens})
    torch.testing.assert_close(torch.tensor(found), model(torch.tensor(tokens)).logits, **CLOSE)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: save_random(kind, folder / kind) for kind in layerwise.MODELS}


@pytest.fixture(scope="module")
def results(sources, tmp_path_factory):
    """Our config and ranks' results, and theirs. A layout's ranks start once for all models."""

    @functools.cache
    def ours(layout):
        keys = "train.global_batch=4", "train.micro_batch=2", "generate.batch_size=3"
        jobs = {kind: pretrained_job(at, *keys, *layout.split()) for kind, at in sources.items()}
        ranks = on_ranks(everything, jobs["olmo3"].config, jobs)
        return {kind: (job.config, [rank[kind] for rank in ranks]) for kind, job in jobs.items()}

    expected = functools.cache(lambda kind: reference(sources[kind], tmp_path_factory.mktemp(kind)))
    return lambda kind, layout: (*ours(layout)[kind], expected(kind))


@pytest.mark.parametrize("kind", layerwise.MODELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_gradients_and_greedy_text(layout, kind, results):
    config, ranks, (their_logits, their_gradients, their_texts) = results(kind, layout)
    scores, parts, texts = zip(*ranks, strict=True)
    found = next(torch.tensor(own) for own in scores if own is not None)
    torch.testing.assert_close(found, their_logits, **CLOSE)
    grads = dict(as_transformers_has_them(config.model, assemble(parts).items()))
    torch.testing.assert_close(grads, their_gradients, rtol=1e-4, atol=2e-6)
    assert texts[0] == their_texts


@pytest.mark.parametrize("kind", layerwise.MODELS)
def test_an_export_has_the_same_bits_and_the_same_meaning(kind, sources, tmp_path):
    out = export(tmp_path / "out", f"model.pretrained={sources[kind]}")
    assert_bit_equal(tensors_in(out), tensors_in(sources[kind]))
    tokens = torch.tensor(SAMPLES["tokens"])
    found, expected = (theirs.load(folder)(tokens).logits for folder in (out, sources[kind]))
    torch.testing.assert_close(found, expected, **CLOSE)


def test_a_deepseek_folder_as_it_is_published(tmp_path):
    """In bf16 but for the bias, with code of its own, a further layer, and version 4's spelling."""
    source = save_random("deepseek", tmp_path / "model", torch.bfloat16)
    scaling = {"type": "yarn", "factor": 4, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32}
    scaling["original_max_position_embeddings"] = 16
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    removed = "rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"
    edit_config(source, *removed, rope_scaling=scaling, rope_theta=50, auto_map=code)
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    weights = {n: t if "e_score" in n else t.bfloat16() for n, t in tensors_in(source).items()}
    further = {f"model.layers.3.{name}.weight": torch.ones(32) for name in ("enorm", "hnorm")}
    save_file(weights | further, source / "model.safetensors")

    out = export(tmp_path / "out", f"model.pretrained={source}", "export.dtype=bf16")
    assert_bit_equal(tensors_in(out), weights)
    written = transformers.AutoConfig.from_pretrained(out).rope_parameters
    assert (written["mscale"], written["mscale_all_dim"]) == (1, 1)
    assert_same_logits(pretrained_job(source), theirs.load(out))
    edit_config(out, "rope_scaling", rope_scaling=scaling)
    assert_same_logits(pretrained_job(source), theirs.load(out))
    assert not (tmp_path / "ran").exists()


OLD_YARN = {"rope_scaling": theirs.YARN}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("olmo3", OLD_YARN | {"rope_theta": 5e5}),
        ("olmo3", OLD_YARN | {"rope_theta": 50.0, "layer_types": [FULL, SLIDING] * 2}),
        ("olmo3", {"rope_parameters": {k: theirs.YARN | {} for k in (FULL, SLIDING)}}),
        ("smollm3", OLD_YARN | {"no_rope_layers": None, "no_rope_layer_interval": 3}),
        ("deepseek", {"rope_scaling": theirs.YARN | {"mscale_all_dim": 0.7}}),
        ("deepseek", {"rope_scaling": theirs.YARN | {"mscale": 0.7}}),
        ("deepseek", {"rope_scaling": theirs.YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}),
    ],
)
def test_other_spellings_of_a_config(kind, fields, tmp_path):
    source = save_random(kind, tmp_path)
    edit_config(source, "rope_parameters", "layer_types", **fields)
    assert_same_logits(pretrained_job(source), theirs.load(source))


@pytest.mark.fast
@pytest.mark.parametrize(
    "fields",
    [
        OLD_YARN | {"rope_theta": 50.0, "transformers_version": "4.57.1"},
        {"rope_parameters": theirs.YARN | {"rope_theta": 50.0}},
    ],
)
def test_an_olmo3_from_an_earlier_transformers_has_one_base_and_stretches_its_full_layers(fields):
    model = model_from({"model_type": "olmo3", **fields})
    ropes = [model.for_layer(index).rope for index in range(4)]
    assert [(rope.theta, rope.factor) for rope in ropes] == [(50, 1)] * 3 + [(50, 4)]


@pytest.mark.parametrize(
    ("keys", "class_name"),
    [
        ("model=deepseek_v3 model.rope.fraction=0.3 model.moe.balance=bias", "DeepseekV3"),
        ("model=deepseek_v3 model.moe.experts=0 model.latent.query_rank=6", "DeepseekV3"),
        ("model=olmo3 model.window=5 model.rope.scaling=yarn model.rope.factor=2", "Olmo3"),
        ("model=olmo3 model.window=null", "Olmo3"),
        ("model=llama model.rope.pattern=NRR model.window=5 model.window_pattern=SF", "SmolLM3"),
    ],
)
def test_a_model_trained_from_scratch_exports(keys, class_name, tmp_path):
    train(tmp_path / "run", "train.steps=2", "model.init_std=0.2", *keys.split())
    load = f"checkpoint.load={tmp_path / 'run'}"
    exported = theirs.load(export(tmp_path / "out", load))
    assert type(exported).__name__ == f"{class_name}ForCausalLM"
    assert_same_logits(job_of(load), exported)


def test_fine_tuning_moves_the_loaded_bias(sources, tmp_path):
    sizes = "model.layers=3", "train.steps=1", "model.moe.bias_rate=0.25"
    train(tmp_path / "run", f"model.pretrained={sources['deepseek']}", *sizes)
    out = export(tmp_path / "out", f"checkpoint.load={tmp_path / 'run'}", "export.dtype=bf16")
    name = "model.layers.2.mlp.gate.e_score_correction_bias"
    before, after = (load_file(at / "model.safetensors")[name] for at in (sources["deepseek"], out))
    assert (after != before).any()
    assert torch.equal(after, before + 0.25 * (after - before).sign())


@pytest.mark.fast
@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 7}, "n_group"),
        ("deepseek_v3", {"n_group": 128, "topk_group": 3}, "topk_group"),
        ("deepseek_v3", {"n_shared_experts": 0}, "n_shared_experts"),
        ("deepseek_v3", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("deepseek_v3", {"kv_lora_rank": "many"}, "kv_lora_rank"),
        ("deepseek_v3", {"rope_scaling": theirs.YARN | {"mscale_all_dim": "1"}}, "mscale_all_dim"),
        ("olmo3", {"rope_parameters": {SLIDING: theirs.YARN}}, "sliding_attention.rope_type"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
    ],
)
def test_what_we_cannot_reproduce_is_named(model_type, fields, named):
    with pytest.raises(MismatchError, match=named):
        model_from({"model_type": model_type, **fields})


@pytest.mark.fast
@pytest.mark.parametrize(
    ("keys", "lost"),
    [
        ("model=deepseek_v3 model.moe.balance=loss", "moe.balance"),
        ("model=deepseek_v3 model.moe.scoring=softmax", "moe.scoring"),
        ("model=deepseek_v3 model.moe.shared_experts=0", "moe.shared_experts"),
        ("model=deepseek_v3 model.moe.dense_layers=[1]", "moe.dense_layers"),
        ("model=deepseek_v3 model.window=4", "model.window"),
        ("model=llama model.moe.experts=4 model.moe.scale=2", "moe.scale"),
        ("model=llama model.rope.interleaved=true", "rope.interleaved"),
        ("model=olmo3 model.rope.pattern=RN", "rope.pattern"),
    ],
)
def test_an_export_that_would_lose_a_setting_is_refused_by_its_key(keys, lost):
    with pytest.raises(MismatchError, match=lost):
        fields_of(tiny_config(*keys.split()).model)


@pytest.mark.fast
def test_any_number_of_rotary_features_survives_its_fraction():
    for plain in range(1, 40):
        fields = {"model_type": "deepseek_v3", "qk_nope_head_dim": plain, "qk_rope_head_dim": 30}
        assert model_from(fields).rotary_width == 30


@pytest.mark.fast
@pytest.mark.parametrize("rank", ["null", 6])
def test_the_least_weights_are_those_of_the_matrices(rank):
    config = tiny_config("model=deepseek_v3", f"model.latent.query_rank={rank}")
    tensors = whole_tensors(config).items()
    matrices = [t.numel() for name, t in tensors if t.dim() > 1 and "router" not in name]
    assert sum(least_weights(config.model)) == sum(matrices)
