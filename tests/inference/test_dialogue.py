import json

import nltk
import pytest

from runner.__main__ import main
from runner.config.generate import GenerateConfig
from runner.errors import InputError
from runner.inference.codec import Codec
from runner.inference.prompts import read_prompts, word_spacer
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support.generation import generate

# As `nltk.word_tokenize` splits them with its English model.
SPLIT = {
    "I don't know. Do you?": "I do n't know . Do you ?",
    'She said "no", (twice)...': "She said `` no '' , ( twice ) ...",
    "Dr. Lee paid $3.50 in the U.S. today. Wow!": "Dr. Lee paid $ 3.50 in the U.S. today . Wow !",
    "J. K. Rowling's gonna win; can't she?": "J. K. Rowling 's gon na win ; ca n't she ?",
}


def files(tmp_path, mode, lines, examples):
    (tmp_path / "in").write_text("\r\n".join(lines), "utf-8-sig")
    (tmp_path / "examples").write_text("\n".join(examples))
    return {"mode": mode, "input": f"{tmp_path}/in", "examples": f"{tmp_path}/examples"}


def prompts(keys, **more):
    config = GenerateConfig(**keys, **more)
    return [prompt.given for prompt in read_prompts(config, Codec(byte_tokenizer(), 999))]


@pytest.mark.fast
def test_knowledge_takes_the_first_line_with_its_key(tmp_path):
    keyed = [{"Tea Green?": [" one ", "two"]}, {"Tea Green?": ["never"]}, {"Jazz Hi": []}]
    lines = ["Tea\tHello [SEP] Green?\tignored", "Jazz\tHi "]
    assert prompts(files(tmp_path, "knowledge", lines, map(json.dumps, keyed))) == [
        "one \ntwo \n( Green? ) Tea =>",
        "( Hi ) Jazz =>",
    ]


@pytest.mark.fast
def test_response_takes_the_first_examples_and_splits_words(tmp_path):
    keys = files(tmp_path, "response", ["Tea\tHi [SEP] It's hot.\tTea, a drink."], [" a", "b", "c"])
    assert prompts(keys, num_examples=2) == [
        "a \nb \nTopic: Tea. User says: It 's hot . We know that: Tea , a drink . System replies:"
    ]


@pytest.mark.fast
def test_words_are_split_as_nltk_splits_them():
    assert list(map(word_spacer(), SPLIT)) == list(SPLIT.values())


@pytest.mark.fast
def test_an_installed_sentence_model_is_used_as_word_tokenize_uses_it(tmp_path, monkeypatch):
    """The model is a small one in NLTK's format, with an abbreviation that the fallback lacks."""
    text = "It is approx. five. Dr. Lee can't come."
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    assert word_spacer()(text) == "It is approx . five . Dr. Lee ca n't come ."
    (folder := tmp_path / "tokenizers" / "punkt_tab" / "english").mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "ortho_context.tab"):
        (folder / name).touch()
    (folder / "abbrev_types.txt").write_text("approx\ndr\n")
    assert word_spacer()(text) == " ".join(nltk.word_tokenize(text))
    assert word_spacer()(text) == "It is approx. five . Dr. Lee ca n't come ."


@pytest.mark.fast
@pytest.mark.parametrize(
    ("mode", "lines", "examples", "expected"),
    [
        ("knowledge", ["a\tb", "a b"], ['{"a b": []}'], "in, line 2: it has 1 column"),
        ("knowledge", ["a\tc"], ['{"a b": []}'], "line 1: .* no line with the key 'a c'"),
        ("knowledge", ["a\tb"], ["", '{"a b": "c"}'], "examples, line 2: write it as"),
        ("response", ["a\tb"], ["c"], "line 1: it has 2 column"),
    ],
)
def test_malformed_lines_are_named(tmp_path, mode, lines, examples, expected):
    with pytest.raises(InputError, match=expected):
        prompts(files(tmp_path, mode, lines, examples))


def test_each_input_line_gets_the_first_greedy_line(run, tmp_path):
    keys = files(tmp_path, "response", ["A\tb\tc", "D\te\tf", "G\th\t"], ["x"])
    overrides = [f"generate.{key}={value}" for key, value in keys.items()]
    assert main(["task=generate", f"checkpoint.load={run}", *overrides]) == 0
    rows = generate(tmp_path, run, prompts(keys), "generate.top_k=1", "generate.max_tokens=64")
    expected = [f"{row['text']}\n".splitlines()[0].strip() for row in rows]
    assert (tmp_path / "in.out").read_text().splitlines() == expected
    assert any(expected)
