"""A model's generation config gives the tokens that it gives in `transformers`."""

import json
import shutil

import pytest
import torch
import transformers

from runner import api
from runner.__main__ import main
from runner.config.generate import GenerateConfig
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.options import Options
from runner.inference.sampling import draw_tokens
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import refusal, tiny
from tests.support.generation import generate, tokens_of

PROMPTS = ["The tide", "a", "ebb and ebb and"]
END, NEW_TOKENS = 256, 16


def their_tokens(folder, prompt, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([list(prompt.encode())])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model.generate(ids, tokenizer=tokenizer, **options)[0, ids.size(1) :].tolist()


def greedy(folder):
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS}
    return [their_tokens(folder, prompt, **options) for prompt in PROMPTS]


def with_fields(model, tmp_path, fields):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END} | fields))
    return folder


def ours(tmp_path, folder, *keys):
    keys = f"generate.max_tokens={NEW_TOKENS}", *keys
    return tokens_of(generate(tmp_path, f"model.pretrained={folder}", PROMPTS, *keys))


@pytest.fixture(scope="module")
def plain(llama):
    return greedy(llama)


# Each makes fields from the tokens that a prompt gets without them.
FIELDS = {
    "penalty": lambda t: {"repetition_penalty": 1.5},
    "suppress": lambda t: {"suppress_tokens": [t[0], t[3]]},
    "begin_suppress": lambda t: {"begin_suppress_tokens": [t[0]]},
    "min_new_tokens": lambda t: {"eos_token_id": [END, t[1]], "min_new_tokens": 5},
    "min_length": lambda t: {"eos_token_id": [END, t[1]], "min_length": 17},
    "ngrams": lambda t: {"no_repeat_ngram_size": 2},
    "bad_words": lambda t: {"bad_words_ids": [[t[1], t[2]], [t[5]], [END]]},
}


@pytest.mark.parametrize("name", FIELDS)
def test_greedy_tokens_are_those_of_transformers(llama, plain, tmp_path, name):
    folder = with_fields(llama, tmp_path, FIELDS[name](max(plain, key=len)))
    assert ours(tmp_path, folder, "generate.temperature=0") == greedy(folder) != plain


@pytest.mark.parametrize("length", [{"max_new_tokens": 70}, {"max_length": 18}], ids=str)
def test_the_model_says_how_long_and_whether_to_sample(llama, tmp_path, length):
    folder = with_fields(llama, tmp_path, length | {"do_sample": False, "suppress_tokens": [END]})
    expected = [their_tokens(folder, prompt) for prompt in PROMPTS]
    assert ours(tmp_path, folder, "generate.max_tokens=null") == expected


def test_a_prompt_that_fills_max_length_is_refused(llama, tmp_path, capfd):
    folder = with_fields(llama, tmp_path, {"max_length": len(PROMPTS[0])})
    with pytest.raises(ValueError, match="max_length"):
        their_tokens(folder, PROMPTS[0])
    (prompts := tmp_path / "two.txt").write_text(f"a\n{PROMPTS[0]}\n")
    keys = f"model.pretrained={folder}", "generate.mode=file", f"generate.input={prompts}"
    said = refusal(capfd, "task=generate", *keys)
    assert "line 2" in said and "set generate.max_tokens" in said
    assert ours(tmp_path, folder, "generate.temperature=0") == greedy(folder)


def test_an_older_model_has_the_fields_in_its_config(llama, plain, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"repetition_penalty": 1.5}))
    assert ours(tmp_path, folder, "generate.top_k=1") == greedy(folder) != plain


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 5.0},
        {"temperature": 0.7, "top_p": 0.6, "repetition_penalty": 3.0},
        {"temperature": 2.0, "top_k": 0, "min_p": 0.3},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_transformers(llama, fields):
    fields, prompt = fields | {"do_sample": True}, list(range(0, 256, 4))
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    asked = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([prompt]), max_new_tokens=1, **asked, **fields)
    expected = output.scores[0][0].softmax(0)
    options = Options.of(GenerateConfig(), GenerationConfig(fields))
    texts = completions(Codec(byte_tokenizer(), 99), [prompt] * 3000, options, seed=0)
    draws = [text.next_row(99, cached=True).draw for text in texts]
    counts = draw_tokens(output.logits[0].expand(3000, -1), draws).bincount(minlength=257)
    assert torch.equal(counts > 0, expected > 0)
    assert counts / 3000 == pytest.approx(expected, abs=0.03)


def test_a_model_loaded_in_python_has_its_generation_config(llama, tmp_path):
    folder = with_fields(llama, tmp_path, {"do_sample": False, "repetition_penalty": 1.5})
    texts = api.load(folder).generate(PROMPTS, max_tokens=NEW_TOKENS)
    assert texts == list(map(byte_tokenizer().decode, greedy(folder)))


@pytest.mark.fast
def test_a_key_beats_the_model():
    model = GenerationConfig({"do_sample": False, "temperature": 0.5, "stop_strings": "."})
    assert Options.of(GenerateConfig(), model) == Options(temperature=0, stop=(".",))
    keys = GenerateConfig(top_k=5, stop=["!"])
    assert Options.of(keys, model) == Options(temperature=0.5, top_k=5, stop=("!",))


@pytest.mark.parametrize(
    ("fields", "said"),
    [({"num_beams": 4}, "num_beams=4"), ({"suppress_tokens": "a"}, "suppress_tokens is malformed")],
)
def test_what_cant_be_applied_is_refused(llama, plain, tmp_path, capfd, fields, said):
    folder = with_fields(llama, tmp_path, fields | {"repetition_penalty": 1.5})
    for task in (["task=generate", "generate.prompt=a"], ["task=serve", "serve.port=0"]):
        assert said in refusal(capfd, *task, f"model.pretrained={folder}")
    assert ours(tmp_path, folder, "generate.top_k=1", "generate.generation_config=false") == plain


def test_samples_during_training_are_refused_before_the_first_step(llama, tmp_path, capfd):
    folder = with_fields(llama, tmp_path, {"num_beams": 4})
    keys = [key for key in tiny(f"run_dir={tmp_path}/run") if not key.startswith("model.")]
    assert main([*keys, f"model.pretrained={folder}", "generate.during_training=[a]"])
    assert "num_beams=4" in capfd.readouterr().err
    assert not list(tmp_path.glob("run/checkpoints/iter_*"))
