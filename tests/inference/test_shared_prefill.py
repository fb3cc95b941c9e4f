"""Equal prompts are read once, and every kind of cache continues each as `transformers` does."""

import pytest
import torch
import transformers

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.completion import Completion
from runner.inference.engine import Engine
from runner.inference.options import Options
from runner.inference.ranks import Replica
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import tiny_config
from tests.support.generation import generate

SHAPE = {"vocab_size": 257, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
SHAPE |= {"eos_token_id": 256, "max_position_embeddings": 128}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
DELTA_NET |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
DELTA_NET |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
MODELS = {
    "by position": ("llama", {}),
    "a window": ("mistral", {"sliding_window": 5}),
    "a recurrent state": ("qwen3_5_text", DELTA_NET),
    "objects": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}
SHORT, OTHER, LONG = "one two", "three", "a prompt that takes several chunks to read"


@pytest.fixture
def prefilled(monkeypatch):
    """The lengths of the rows with several tokens that the model is given."""
    lengths, batch_of = [], Replica._batch

    def counting(self, step):
        batch = batch_of(self, step)
        lengths.extend(length for length in batch.cache.lengths if length > 1)
        assert len(batch.tokens) == len(batch.cache.lengths)
        return batch

    monkeypatch.setattr(Replica, "_batch", counting)
    return lengths


@pytest.mark.parametrize("cache", MODELS)
def test_equal_prompts_are_prefilled_once(tmp_path, cache, prefilled, monkeypatch):
    monkeypatch.setattr("runner.inference.engine.PREFILL_TOKENS", 16)
    kind, fields = MODELS[cache]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | fields)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().save(folder)

    prompts = [SHORT, SHORT, OTHER, SHORT, OTHER, LONG, LONG, LONG]
    rows = generate(tmp_path, f"model.pretrained={folder}", prompts)
    assert sum(prefilled) == len(SHORT + OTHER + LONG)
    assert len({tuple(row["tokens"]) for row in rows}) == len(prompts)
    for prompt, row in zip(prompts, rows, strict=True):
        logits = theirs(torch.tensor([[*prompt.encode(), *row["tokens"][:-1]]])).logits
        expected = logits[0, len(prompt) - 1 :].log_softmax(1)[range(row["length"]), row["tokens"]]
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_shared_prefill_goes_on_without_the_one_that_began_it(monkeypatch):
    monkeypatch.setattr("runner.inference.engine.PREFILL_TOKENS", 4)
    config, codec = tiny_config("model.init_std=0.3"), Codec(byte_tokenizer(), 16)
    replica = Replica(get_model(config, Mesh(config.parallel)), codec, pack_weights=False)

    def last_of(*seeds):
        asked = [Completion(codec, list(range(10)), Options(5), seed) for seed in seeds]

        def run(steps):
            asked[0].abandoned = len(asked) > 1
            return [replica.run(steps[0])]

        *_, last = Engine(run, 1, config.generate, cached=True).complete(asked)
        return [score.token for score in last.scores]

    assert last_of(0, 1, 2) == last_of(2) != last_of(0)


def test_equal_prompts_wait_for_slots_to_share(tmp_path, llama, prefilled):
    prompts = [f"prompt {number}" for number in range(8) for _ in range(4)]
    early = "generate.stop=[a,e,i,o,u,t,n,s,r]", "generate.max_tokens=30"
    rows = generate(
        tmp_path, f"model.pretrained={llama}", prompts, *early, "generate.batch_size=16"
    )
    assert len({row["length"] for row in rows}) > 5
    assert len(prefilled) == 8
