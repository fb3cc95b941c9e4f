import math

import pytest
import torch

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.errors import RunError
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import USER_CODE, last_checkpoint, saved_tensors, tiny_config, train
from tests.support.generation import LIVELY, PROMPTS, generate, tokens_of
from tests.support.plain_gpt import loss_and_gradients

OWN = USER_CODE / "decoding_layers.py"
SAMPLED = ("generate.temperature=1.5", "generate.top_p=0.95")


@pytest.fixture(scope="module")
def alone(run, tmp_path_factory):
    """Samples from one process that takes one prompt at a time."""
    return generate(
        tmp_path_factory.mktemp("alone"), run, PROMPTS, *SAMPLED, "generate.batch_size=1"
    )


def plain_logprob(weights, row):
    """The log-probability of a row's tokens, by a float64 model that has no cache."""
    prompt = list(row["prompt"].encode())
    tokens = torch.tensor([prompt + row["tokens"]])
    labels = tokens[:, 1:].clone()
    labels[:, : len(prompt) - 1] = -100
    return -loss_and_gradients(weights, tokens[:, :-1], labels, heads=4)[0] * row["length"]


@pytest.mark.parametrize("which", ["model", "ema"])
def test_log_probabilities_are_those_of_a_plain_model(run, tmp_path, which):
    saved = saved_tensors(last_checkpoint(run))
    weights = {k.partition("/")[2]: v for k, v in saved.items() if k.startswith(f"{which}/")}
    for row in generate(tmp_path, run, PROMPTS, f"checkpoint.weights={which}"):
        assert sum(row["logprobs"]) == pytest.approx(plain_logprob(weights, row), rel=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        "generate.batch_size=32",
        "generate.batch_size=3",
        "generate.cache_tokens=100",
        "parallel.tp=2 parallel.pp=2 parallel.virtual_stages=2 parallel.sequence_parallel=true",
        "parallel.dp=3 generate.batch_size=2",
    ],
)
def test_neither_batch_nor_layout_changes_a_sample(run, tmp_path, alone, layout):
    rows = generate(tmp_path, run, PROMPTS, *SAMPLED, *layout.split())
    assert tokens_of(rows) == tokens_of(alone)
    for row, other in zip(rows, alone, strict=True):
        assert row["logprobs"] == pytest.approx(other["logprobs"], abs=1e-3)


def test_sequences_that_end_early_free_their_cache_slots(run, tmp_path):
    prompts = [f"{number}" * (1 + number % 9) for number in range(40)]
    early = "generate.stop=[a,e,i,o,u,t,n,s,r]", "generate.max_tokens=30"
    alone = generate(tmp_path, run, prompts, *early, "generate.batch_size=1")
    assert len({row["length"] for row in alone}) > 5
    together = generate(tmp_path, run, prompts, *early, "generate.batch_size=6", "parallel.dp=2")
    assert tokens_of(together) == tokens_of(alone)


def test_a_long_prompt_is_read_in_parts(run, tmp_path, alone, monkeypatch):
    monkeypatch.setattr("runner.inference.engine.PREFILL_TOKENS", 16)
    assert tokens_of(generate(tmp_path, run, PROMPTS, *SAMPLED)) == tokens_of(alone)


@pytest.mark.parametrize("family", ["gpt", "t5", "llama model.window=12"])
def test_sequences_that_outgrow_the_cache_wait_and_end_the_same(family, monkeypatch):
    keys = f"model={family} model.layers=1 model.init_std=0.3 model.vocab_size=400".split()
    config = tiny_config(*keys, "model.max_positions=200", "generate.cache_tokens=200")
    model, codec = (
        get_model(config, Mesh(config.parallel)),
        Codec.of(config.model, byte_tokenizer()),
    )

    def work(engine):
        options = Options(70, min_tokens=70)
        texts = list(completions(codec, [[97], [98] * 5, [99] * 9], options, seed=0))
        engine.add(texts)
        sizes = []
        while engine.load:
            sizes.append(len(engine.step()))
        return sizes, [[score.token for score in text.scores] for text in texts]

    _, expected = with_engine(work, model, codec, config, pack_weights=False)
    monkeypatch.setattr("runner.inference.completion.FIRST_RESERVATION", 4)
    monkeypatch.setattr("runner.inference.engine.PREFILL_TOKENS", 27)
    sizes, found = with_engine(work, model, codec, config, pack_weights=False)
    assert found == expected
    assert sizes[0] == 3 and len(sizes) > 70, "all began together, and one had to wait"


def test_seeds_follow_the_prompt_and_not_its_line(run, tmp_path, alone):
    rows = generate(tmp_path, run, [*PROMPTS[::-1], PROMPTS[0]], *SAMPLED)
    assert tokens_of(rows[-2::-1]) == tokens_of(alone)
    assert rows[-1]["tokens"] != alone[0]["tokens"]
    assert tokens_of(generate(tmp_path, run, PROMPTS, *SAMPLED, "seed=7")) != tokens_of(alone)


def test_padding_ids_are_never_drawn(run, tmp_path):
    rows = generate(tmp_path, run, ["a"] * 32, "generate.temperature=100")
    drawn = [token for row in rows for token in row["tokens"]]
    assert len(drawn) > 300 and 240 < max(drawn) <= 256


def test_a_text_ends_with_the_context(run, tmp_path, capfd):
    rows = generate(tmp_path, run, ["x" * 90, "x" * 96], "generate.top_k=1")
    assert [(row["length"], row["finished"]) for row in rows] == [(7, False), (1, False)]
    assert "96 positions" in capfd.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_near_fp32(run, tmp_path, precision):
    full, half = (
        generate(tmp_path, run, PROMPTS, "generate.top_k=1", f"precision={name}")
        for name in ("fp32", precision)
    )
    firsts = [[row["logprobs"][0] for row in rows] for rows in (full, half)]
    assert firsts[0] != firsts[1] == pytest.approx(firsts[0], abs=0.2)
    assert all(math.isfinite(logprob) for row in half for logprob in row["logprobs"])


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("model=llama model.kv_heads=2", "parallel.tp=2 parallel.pp=2"),
        ("model.moe.experts=4", "parallel.dp=2 parallel.ep=2 parallel.tp=2"),
        ("model=t5 model.layers=2", "parallel.dp=2 parallel.pp=2"),
    ],
)
def test_every_family_gives_one_output_on_any_layout(tmp_path, model, layout):
    train(run := tmp_path / "run", *LIVELY, *model.split())
    alone = generate(tmp_path, run, PROMPTS, *SAMPLED, "generate.batch_size=1")
    split = generate(tmp_path, run, PROMPTS, *SAMPLED, "generate.batch_size=3", *layout.split())
    assert tokens_of(split) == tokens_of(alone)


def test_attention_that_ignores_the_cache_is_given_whole_sequences(tmp_path):
    own = f"model.attention={OWN}:Forgetful"
    train(tmp_path / "stock", *LIVELY)
    train(tmp_path / "own", *LIVELY, own)
    expected = generate(tmp_path, tmp_path / "stock", PROMPTS)
    rows = generate(tmp_path, tmp_path / "own", PROMPTS, own, "parallel.dp=2")
    assert tokens_of(rows) == tokens_of(expected)


@pytest.mark.fast
def test_a_layer_that_mixes_positions_itself_decodes_without_the_cache(caplog):
    config, codec = tiny_config(f"model.mlp={OWN}:ShiftedMlp"), Codec(byte_tokenizer(), 16)

    def work(engine):
        [drawn] = engine.complete(completions(codec, [[97]], Options(8), seed=0))
        whole = [97, *(score.token for score in drawn.scores)]
        [scored] = engine.complete(completions(codec, [whole], Options(0, score_prompt=True), 0))
        expected = [score.logprob for score in scored.prompt_scores]
        assert [score.logprob for score in drawn.scores] == pytest.approx(expected, abs=1e-5)

    model = get_model(config, Mesh(config.parallel))
    with_engine(work, model, codec, config, pack_weights=False)
    assert "without the cache" in caplog.text


@pytest.mark.parametrize(("mlp", "warns"), [("Mlp", False), ("ShiftedMlp", True)])
def test_own_layers_lose_the_cache_only_if_they_must(tmp_path, capfd, mlp, warns):
    own = f"model.mlp={OWN}:{mlp}"
    train(run := tmp_path / "run", *LIVELY, "model=t5", "model.layers=1", own)
    generate(tmp_path, run, PROMPTS, own, "parallel.pp=2")
    assert ("without the cache" in capfd.readouterr().err) == warns


@pytest.mark.fast
def test_scores_that_overflow_are_an_error_and_spoil_no_other_text():
    config, codec = tiny_config("model.tied=false"), Codec(byte_tokenizer(), 16)
    model = get_model(config, Mesh(config.parallel))
    next(s for s in model.shards if s.name == "embedding.tokens.weight").value[7] = math.nan

    def work(engine):
        def texts(*prompts):
            done = engine.complete(completions(codec, prompts, Options(4, top_k=1), seed=0))
            return [completion.text for completion in done]

        before = texts([97] * 9, [98])
        with pytest.raises(RunError, match="not finite"):
            texts([7] * 12, [7] * 12)
        assert texts([97] * 9, [98]) == before

    with_engine(work, model, codec, config, pack_weights=False)
