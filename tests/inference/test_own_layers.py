"""A user's model generates what a loop over its forward pass does."""

import pytest

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.loaded import WholeModel
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import USER_CODE, tiny_config

pytestmark = pytest.mark.fast

OWN = USER_CODE / "decoding_layers.py"
PROMPTS = [list(text) for text in (b"a", b"Hello, world", b"The tide is in, and")]


def greedy(*overrides):
    """The config, the model, and each prompt's scores from the engine."""
    config = tiny_config("model.layers=2", "model.max_positions=32", *overrides)
    model, codec = get_model(config, Mesh(config.parallel)), Codec(byte_tokenizer(), 32)

    def work(engine):
        done = engine.complete(completions(codec, PROMPTS, Options(6, top_k=1), seed=0))
        return [completion.scores for completion in done]

    scores = with_engine(work, model, codec, config, pack_weights=False)
    return config, model, scores


@pytest.mark.parametrize(
    "own",
    [
        "provider={}:shifting",
        "norm={}:ShiftedNorm",
        "mlp={}:FaintlyLaggingMlp",
        "mlp={}:PoolingMlp",
    ],
)
def test_greedy_tokens_are_those_of_an_argmax_loop(own):
    config, model, found = greedy(f"model.{own.format(OWN)}", "model.init_std=0.3")
    whole = WholeModel(model, config.model)
    for prompt, scores in zip(PROMPTS, found, strict=True):
        tokens = list(prompt)
        for score in scores:
            logprob, token = whole([tokens])[0, -1].log_softmax(0).max(0)
            assert score[:2] == (token, pytest.approx(float(logprob), abs=1e-5))
            tokens.append(score.token)


@pytest.mark.parametrize(
    ("keys", "mixes"),
    [
        (f"model.mlp={OWN}:FaintlyLaggingMlp", True),
        (f"model.mlp={OWN}:Mlp", False),
        (f"model.mlp={OWN}:Mlp model=llama model.window=4", False),
    ],
    ids=["lagging", "plain", "windowed"],
)
def test_faint_mixing_is_told_from_rounding_in_bf16(caplog, keys, mixes):
    greedy(*keys.split(), "precision=bf16")
    assert ("without the cache" in caplog.text) == mixes
