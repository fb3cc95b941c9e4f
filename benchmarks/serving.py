"""Serving throughput with many clients and with one. Every answer is checked.

A fifth of the requests are malformed.

python -m benchmarks.serving [--model ID] [--requests N] [--clients N] [--tokens N]
"""

import argparse
import http.client
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import transformers

from tests.support.generation import server

OPENINGS = ("The city of", "In 1905, a young clerk from", "My favourite thing about", "Why is")
PLACES = ("Paris", "the far north of Canada", "Tokyo", "a small village in Peru")
MALFORMED = (
    '{"prompts": ["cut short',
    '{"prompts": "not a list", "prompt": 7}',
    '{"prompts": ["a"], "tokens_to_generate": 1000000000}',
    '{"prompt": [99999999]}',
    json.dumps({"prompts": ["word " * 9000]}),
)


class Case(NamedTuple):
    method: str
    path: str
    body: str
    text: str | None  # the right answer, or None if that is a refusal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=8)
    arguments = parser.parse_args()
    cases = make_cases(arguments.model, arguments.requests, arguments.tokens)
    tenth = len(cases) // 10
    with server(f"model.pretrained={arguments.model}") as process:
        # One client takes a tenth of the requests before the others, and another tenth after them.
        before = seconds_for(cases[:tenth], 1, process.url)
        many = len(cases) / seconds_for(cases, arguments.clients, process.url)
        single = 2 * tenth / (before + seconds_for(cases[tenth : 2 * tenth], 1, process.url))
    print(
        f"all {len(cases)} answers are right. {arguments.clients} clients: {many:.1f} requests/s, "
        f"one client: {single:.1f}, ratio {many / single:.2f}"
    )


def make_cases(model: str, count: int, tokens: int) -> list[Case]:
    """Both protocols in turn, with the answers that `transformers` gives."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    good = []
    for prompt in map(" ".join, itertools.product(OPENINGS, PLACES)):
        inputs = tokenizer(prompt, return_tensors="pt")
        [ids] = reference.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        megatron = {"prompts": [prompt], "tokens_to_generate": tokens, "top_k": 1}
        openai = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "echo": True}
        good.append(Case("PUT", "/api", json.dumps(megatron), text))
        good.append(Case("POST", "/v1/completions", json.dumps(openai), text))
    bad = [case._replace(body=body, text=None) for body in MALFORMED for case in good[:2]]
    next_good, next_bad = itertools.cycle(good), itertools.cycle(bad)
    return [next(next_bad if number % 5 == 4 else next_good) for number in range(count)]


def seconds_for(cases: list[Case], clients: int, url: str) -> float:
    def check(case: Case) -> None:
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        connection.request(case.method, case.path, case.body)
        response = connection.getresponse()
        reply = json.load(response)
        connection.close()
        if case.text is None:
            assert response.status == 400 and reply["message"], (case, reply)
        else:
            text = reply["text"][0] if case.path == "/api" else reply["choices"][0]["text"]
            assert text == case.text, (case, reply)

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(check, cases))
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
