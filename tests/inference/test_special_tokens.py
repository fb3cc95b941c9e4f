"""A text that is continued or scored gets the tokenizer's leading tokens, and no trailing ones."""

import json

import pytest
import tokenizers
import torch
import transformers

from runner.__main__ import main
from runner.inference.codec import Codec
from runner.tokenizers.tokenizer import END_OF_DOCUMENT, Tokenizer, byte_tokenizer
from tests.support.generation import save_llama

SPECIAL = [("<open>", 257), ("<more>", 258), (END_OF_DOCUMENT, 256)]


def framing(template, bos="<open>"):
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().definition)
    backend.add_special_tokens(["<open>", "<more>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=SPECIAL
    )
    return Tokenizer(backend.to_str(), {"eos_token": END_OF_DOCUMENT, "bos_token": bos})


@pytest.mark.fast
@pytest.mark.parametrize(
    ("template", "bos", "expected"),
    [
        (f"<open> $A {END_OF_DOCUMENT}", "<open>", [257, 97]),
        (f"$A {END_OF_DOCUMENT}", END_OF_DOCUMENT, [97]),
        ("<open> <more> $A", None, [257, 258, 97]),
    ],
)
def test_a_prompt_gets_what_comes_before_a_text(template, bos, expected):
    assert Codec(framing(template, bos), 9).encode("a") == expected


def test_choices_are_scored_without_an_appended_end_token(tmp_path):
    folder = save_llama(tmp_path / "model", framing(f"<open> $A {END_OF_DOCUMENT}"))
    model, choices = transformers.AutoModelForCausalLM.from_pretrained(folder), list("ABCDEFGH")
    with (tmp_path / "q.jsonl").open("w") as file:
        for context in (f"Q{number}:" for number in range(12)):
            logits = model(torch.tensor([[257, *f"{context} ".encode()]])).logits[0, -1]
            answer = int(logits[list(map(ord, choices))].argmax())
            print(json.dumps({"context": context, "choices": choices, "answer": answer}), file=file)
    keys = f"eval.choices.q={tmp_path}/q.jsonl", "data.split=[1,0,0]", f"eval.out={tmp_path}/out"
    assert main(["task=eval", f"model.pretrained={folder}", *keys]) == 0
    assert json.loads((tmp_path / "out").read_text())["eval/q/accuracy"] == 1
