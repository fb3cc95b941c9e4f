"""Mistral, Qwen, OLMo-2, Gemma 3 and GPT-NeoX compute what `transformers` computes."""

import functools

import numpy as np
import pytest
import torch

from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.build import start_model
from runner.models.describe import describe
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import fields_of
from runner.weights.exporting import as_transformers_has_them
from tests.support import assemble, assert_same_run, on_ranks, theirs, tiny_config, train
from tests.support.exports import assert_bit_equal, export, tensors_in
from tests.support.jobs import gradients, job_of, logits, pretrained_job
from tests.support.theirs import uneven_samples

LAYOUTS = ["", "parallel.tp=2 parallel.pp=2"]
# The models to run on each layout. The last has two ranks for each of two key-value heads.
KINDS = {
    **dict.fromkeys(LAYOUTS, tuple(theirs.LATER_MODELS)),
    "parallel.tp=4 parallel.sequence_parallel=true": ("olmo2", "gemma3"),
}
PROMPTS = [[5], [*range(40, 51)], [9, 8, 7]]  # shorter and longer than the windows
NEW_TOKENS = 12
STEP = ("train.global_batch=4", "train.micro_batch=2", "model.moe.balance_weight=0")
OWN_ATTENTION = """
from runner import api

class Mine(api.RotaryAttention):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.given = config.index, config.window, config.rope.theta
"""


def greedy(mesh, job):
    codec = Codec.of(job.config.model, job.tokenizer)

    def complete(engine):
        done = engine.complete(completions(codec, PROMPTS, Options(NEW_TOKENS, top_k=1), 0))
        return [[score.token for score in completion.scores] for completion in done]

    return with_engine(complete, start_model(job, mesh), codec, job.config, pack_weights=True)


def everything(mesh, config, jobs, samples):
    return {
        name: (
            logits(mesh, job.config, job, {"tokens": samples["tokens"]}),
            gradients(mesh, job.config, job, samples),
            greedy(mesh, job),
        )
        for name, job in jobs.items()
    }


def ours(sources, layout, samples):
    """For each model: its config, logits, loss and norm, gradients and greedy tokens."""
    jobs = {name: pretrained_job(path, *STEP, *layout.split()) for name, path in sources.items()}
    ranks, results = on_ranks(everything, next(iter(jobs.values())).config, jobs, samples), {}
    for name, job in jobs.items():
        scores, steps, texts = zip(*(rank[name] for rank in ranks), strict=True)
        whole = assemble(parts for _, parts in steps)
        results[name] = {
            "logits": next(torch.tensor(found) for found in scores if found is not None),
            "loss_and_norm": (steps[0][0].loss, steps[0][0].norm),
            "gradients": dict(as_transformers_has_them(job.config.model, whole.items())),
            "greedy": texts[0],
        }
    return results


def reference(source, samples, folder, known_ids, dtype=torch.float64):
    """The same from `transformers`. Only the tokenizer's `known_ids` are generated."""
    model = theirs.load(source, experts_implementation="eager").to(dtype)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    options["suppress_tokens"] = [*range(known_ids, model.config.vocab_size)]
    texts = [model.generate(torch.tensor([ids]), **options)[0, len(ids) :] for ids in PROMPTS]
    scores = model(torch.tensor(samples["tokens"])).logits.detach().float()
    (loss := theirs.mean_loss(model, samples)).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    return {
        "logits": scores,
        "loss_and_norm": (loss.item(), norm.item()),
        "gradients": theirs.saved_gradients(model, folder),
        "greedy": [text.tolist() for text in texts],
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Ours and theirs for a model and a layout. The ranks of a layout start once for all models."""
    folder, samples = tmp_path_factory.mktemp("models"), uneven_samples(encoder_decoder=False)
    sources = {kind: theirs.save_random(kind, folder / kind) for kind in theirs.LATER_MODELS}
    found = functools.cache(
        lambda layout: ours({kind: sources[kind] for kind in KINDS[layout]}, layout, samples)
    )
    expected = functools.cache(lambda kind: reference(sources[kind], samples, folder / "d", 257))
    return lambda kind, layout: (found(layout)[kind], expected(kind))


@pytest.mark.parametrize(("layout", "kind"), [(a, kind) for a in KINDS for kind in KINDS[a]])
def test_logits_gradients_and_greedy_text_of_small_random_models(kind, layout, results):
    found, expected = results(kind, layout)
    torch.testing.assert_close(found["logits"], expected["logits"], rtol=1e-4, atol=2e-5)
    assert found["loss_and_norm"] == pytest.approx(expected["loss_and_norm"], rel=1e-5)
    torch.testing.assert_close(found["gradients"], expected["gradients"], rtol=1e-4, atol=2e-6)
    assert found["greedy"] == expected["greedy"]


@pytest.mark.fast
def test_a_users_class_gets_its_layers_index_and_window(tmp_path):
    (code := tmp_path / "mine.py").write_text(OWN_ATTENTION)
    config = tiny_config("model=gemma3", "model.window_pattern=SSF", f"model.attention={code}:Mine")
    layers = describe(config, Mesh(config.parallel))
    found = [layers[f"blocks.{index}"].attention.given for index in range(4)]
    assert found == [(0, 1024, 1e4), (1, 1024, 1e4), (2, None, 1e6), (3, 1024, 1e4)]


@pytest.mark.fast
def test_yarn_stretches_a_pretrained_model_as_an_edited_config_does(tmp_path):
    source = theirs.save_random("llama", tmp_path / "model")
    stretch = "model.rope.scaling=yarn", "model.rope.factor=4", "model.max_positions=256"
    job, tokens = pretrained_job(source, *stretch), np.arange(200)[None]
    (found,) = on_ranks(logits, job.config, job, {"tokens": tokens})
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    expected = theirs.load(source, rope_parameters=yarn | {"original_max_position_embeddings": 64})
    torch.testing.assert_close(
        torch.tensor(found), expected(torch.tensor(tokens)).logits, rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize(
    ("keys", "class_name"),
    [
        ("model=llama model.qk_norm=true", "Qwen3ForCausalLM"),
        ("model=llama model.window=5 model.rope.scaling=linear model.rope.factor=2", "Mistral"),
        ("model=qwen2 model.window=5 model.window_pattern=SF", "Qwen2"),
        ("model=mistral model.window=5 model.moe.experts=3 model.moe.ffn_hidden=8", "Mixtral"),
        ("model=qwen3 model.moe.experts=3 model.moe.top_k=1 model.moe.dense_layers=1", "Qwen3Moe"),
        ("model=olmo2 model.kv_heads=2", "Olmo2"),
        ("model=gemma3 model.window=5 model.window_pattern=SF model.logit_cap=2", "Gemma3"),
        ("model=gemma3 model.window=null", "Gemma3"),
        ("model=gpt_neox model.parallel_residual=false model.tied=true", "GPTNeoX"),
    ],
)
def test_a_model_trained_from_scratch_exports_as_the_class_that_computes_it(
    keys, class_name, tmp_path
):
    quick = "model.layers=2", "train.steps=2", "model.init_std=0.2"
    train(tmp_path / "run", *quick, *keys.split())
    load = f"checkpoint.load={tmp_path / 'run'}"
    exported = theirs.load(export(tmp_path / "out", load))
    assert type(exported).__name__.startswith(class_name)
    job, tokens = job_of(load), np.arange(32).reshape(2, 16)
    (found,) = on_ranks(logits, job.config, job, {"tokens": tokens})
    torch.testing.assert_close(
        torch.tensor(found), exported(torch.tensor(tokens)).logits, rtol=1e-4, atol=2e-5
    )


@pytest.mark.fast
@pytest.mark.parametrize(
    ("keys", "lost"),
    [
        ("model=llama model.logit_cap=30", "model.logit_cap=30.0"),
        ("model=llama model.attention_scale=0.1", "model.attention_scale=0.1"),
        ("model=llama model.rope.fraction=0.5", "model.rope.fraction=0.5"),
        ("model=llama model.moe.experts=2 model.moe.top_k=1", "model.moe.top_k=1"),
        ("model=qwen3 model.moe.experts=2 model.moe.shared_experts=1", "moe.shared_experts=1"),
        ("model=qwen3 model.moe.experts=2 model.moe.balance=bias", 'model.moe.balance="bias"'),
        ("model=gemma3 model.rope.local_theta=null model.rope.factor=2", "rope.local_theta=null"),
        ("model=olmo2 model.qk_norm=true", "model.qk_norm=true"),
        ("model=gpt_neox model.kv_heads=2", "model.kv_heads=2"),
        ("model=gpt model.window=4", "model.window=4"),
    ],
)
def test_an_export_that_would_lose_a_setting_is_refused_by_its_key(keys, lost):
    with pytest.raises(MismatchError, match=lost):
        fields_of(tiny_config(*keys.split()).model)


@pytest.mark.hub
def test_pythia(from_hub, tmp_path):
    name, samples = from_hub("EleutherAI/pythia-70m"), uneven_samples(encoder_decoder=False)
    tokenizer = pretrained_job(name).tokenizer
    text = "The layout is not a hyperparameter: any checkpoint continues on any number of machines."
    ids = np.resize(tokenizer.encode(text), (4, 17))
    samples |= {"tokens": ids[:, :-1].copy(), "labels": ids[:, 1:].copy()}
    exact, rounded = (
        reference(name, samples, tmp_path / "gradients", tokenizer.vocab_size, dtype)
        for dtype in (torch.float64, torch.float32)
    )

    def errors(found):
        pairs = ((found["gradients"][key], value) for key, value in exact["gradients"].items())
        worst = max((a - b).norm() / b.norm() for a, b in pairs)
        return np.array([(found["logits"] - exact["logits"]).abs().max(), worst])

    # Its logits pass 1,000, so the measure is what rounding does to transformers' own fp32 results.
    print(f"errors of logits and gradients in transformers: {errors(rounded)}")
    for layout in LAYOUTS:
        found = ours({name: name}, layout, samples)[name]
        print(f"and with '{layout}': {errors(found)}")
        assert (errors(found) < 3 * errors(rounded)).all()
        assert found["greedy"] == exact["greedy"]

    exported = tensors_in(export(tmp_path / "out", f"model.pretrained={name}", "export.dtype=fp16"))
    buffers = ("attention.bias", "attention.masked_bias", "inv_freq")
    assert_bit_equal(
        exported, {k: t for k, t in tensors_in(name).items() if not k.endswith(buffers)}
    )


def test_layers_with_two_kinds_of_rope_recompute_selectively(tmp_path):
    keys = "model=gemma3", "model.window=5", "model.window_pattern=SSF", "train.steps=2"
    expected = train(tmp_path / "plain", *keys)
    assert_same_run(train(tmp_path / "selective", *keys, "train.recompute=selective"), expected)
