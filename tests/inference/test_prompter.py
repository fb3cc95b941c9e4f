"""Conversations beside plain prompts, in `generate.mode=file` and `Loaded.generate`."""

import pytest
import torch
import transformers

from runner import api
from runner.__main__ import main
from tests.support import refusal, theirs
from tests.support.chats import save_tokenizer, their_ids, turns
from tests.support.corpora import write_records
from tests.support.generation import rows_of

pytestmark = pytest.mark.usefixtures("cache")

TOOLS = [{"name": "f"}]
# Each record, and the text or the arguments of `apply_chat_template` that it stands for.
CASES = [
    ({"messages": turns("is it red")}, (turns("is it red"), None)),
    ({"prompt": "the cat"}, "the cat"),
    ({"prompt": turns("no", "it", "red")}, (turns("no", "it", "red"), None)),
    ({"messages": turns("cat", "it is"), "prompt": None}, (turns("cat"), None)),
    ({"messages": turns("it"), "tools": TOOLS}, (turns("it"), TOOLS)),
    ({"conversations": [{"from": "human", "value": "small"}]}, (turns("small"), None)),
    ({"text": "sleeps", "messages": turns("no")}, "sleeps"),
    ("a string", "a string"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random model that writes <|eot|> in place of the third token of its first reply."""
    folder = save_tokenizer(theirs.save_random("llama", tmp_path_factory.mktemp("model")), "qwen")
    model, tokenizer = theirs.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    swapped = [their_output(model, tokenizer, CASES[0][1])[1][2], tokenizer.vocab["<|eot|>"]]
    model.lm_head.weight.data[swapped] = model.lm_head.weight.data[swapped[::-1]]
    model.save_pretrained(folder)
    return folder


def their_output(model, tokenizer, given):
    """The prompt's ids, the greedy ones that follow, and their log-probabilities."""
    ends = [tokenizer.eos_token_id]
    if isinstance(given, str):
        ids = tokenizer.encode(given)
    else:
        ids = their_ids(tokenizer, given[0], tools=given[1], add_generation_prompt=True)
        ends.append(tokenizer.vocab["<|eot|>"])
    output = model.generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=6,
        eos_token_id=ends,
        suppress_tokens=list(range(len(tokenizer), model.config.vocab_size)) or None,
    )
    new = output[0, len(ids) :].tolist()
    return ids, new, their_logprobs(model, ids, new)


@torch.no_grad()
def their_logprobs(model, ids, new):
    scores = model(torch.tensor([ids + new])).logits[0, len(ids) - 1 :].log_softmax(-1)
    return pytest.approx(scores[range(len(new)), new].tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def expected(folder):
    model, tokenizer = theirs.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return [their_output(model, tokenizer, given) for _, given in CASES]


def test_a_file_mixes_conversations_and_prompts(folder, expected, tmp_path):
    file = write_records(tmp_path / "input", [record for record, _ in CASES])
    keys = "generate.max_tokens=6", "generate.temperature=0", "generate.logprobs=true"
    keys += "generate.mode=file", f"generate.input={file}", f"model.pretrained={folder}"
    assert main(["task=generate", *keys]) == 0
    rows = rows_of(f"{file}.out")
    for row, (_, given), (_, tokens, logprobs) in zip(rows, CASES, expected, strict=True):
        assert (row["tokens"], row["logprobs"]) == (tokens, logprobs)
        assert row["prompt"] == given if isinstance(given, str) else row["messages"] == given[0]
    assert rows[0]["finished"] and rows[0]["length"] <= 3 and "<|eot|>" not in rows[0]["text"]


def test_bad_conversations_are_named(folder, tmp_path, capfd):
    records = [{"messages": each} for each in ([{"role": "cat"}], turns("x" * 99), "hello")]
    file = write_records(tmp_path / "input.jsonl", records)
    keys = "generate.mode=file", f"generate.input={file}", f"model.pretrained={folder}"
    message = refusal(capfd, "task=generate", *keys)
    for fault in ("1: message 1", "2: the prompt has", '3: "messages" is "hello"'):
        assert f"line {fault}" in message


def test_a_loaded_model_gives_ids_and_log_probabilities(folder, expected):
    loaded, greedy = api.load(folder), {"max_tokens": 6, "temperature": 0}
    results = loaded.generate([record for record, _ in CASES], logprobs=True, **greedy)
    assert [(each.prompt_tokens, each.tokens, each.logprobs) for each in results] == expected
    assert [each.finished for each in results[:2]] == [True, False]
    chat, text = turns("is it red"), "the cat"
    assert loaded.generate(chat, **greedy) == results[0].text
    assert loaded.generate([chat, text], **greedy) == [results[0].text, results[1].text]
    sampled = loaded.generate(text, logprobs=True, max_tokens=6, temperature=3)
    assert sampled.tokens != results[1].tokens
    assert sampled.text == loaded.generate(text, max_tokens=6, temperature=3)
    assert sampled.logprobs == their_logprobs(theirs.load(folder), expected[1][0], sampled.tokens)
    with pytest.raises(api.InputError, match="generate takes a string"):
        loaded.generate([1, 2])
