"""What the tests of decoding and serving share."""

import contextlib
import json
import os
import re
import subprocess
import sys

from runner.__main__ import main
from tests.support import ROOT

# Large weights make each token depend on all before it, so that a wrong position or key shows.
LIVELY = ("model.init_std=0.3", "data.seq_len=96", "train.steps=2", "optim.lr=0.02")
PROMPTS = ["a", "Hello, world", "def main():", "é" * 20, "x" * 70, "12", "The end."]


def generate(tmp_path, weights, prompts, *overrides):
    """The output rows for `prompts`. `weights` is a run's folder, or an override."""
    file = tmp_path / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    source = weights if isinstance(weights, str) else f"checkpoint.load={weights}"
    defaults = ["generate.mode=file", "generate.logprobs=true", "generate.max_tokens=12"]
    defaults.append(f"generate.output={file}.out")
    merged = dict(item.split("=", 1) for item in [*defaults, *overrides])
    arguments = [f"{key}={value}" for key, value in merged.items()]
    assert main(["task=generate", "device=cpu", source, f"generate.input={file}", *arguments]) == 0
    return rows_of(f"{file}.out")


def save_llama(folder, tokenizer, **fields):
    """A random Llama that `transformers` builds, with one of Lockstep's tokenizers."""
    import torch
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": 4096, "initializer_range": 0.3}
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.vocab_size, eos_token_id=tokenizer.eod, **shape | fields
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def rows_of(path):
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        return [json.loads(line) for line in file.read().splitlines()]


def tokens_of(rows):
    return [row["tokens"] for row in rows]


@contextlib.contextmanager
def server(*overrides, **environment):
    """A server in a process of its own, on a free port of loopback. Yields it with its `url`."""
    command = [sys.executable, "-m", "runner", "task=serve", "serve.port=0", "device=cpu"]
    with subprocess.Popen(
        [*command, *overrides],
        cwd=ROOT,
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            said = ""
            while not (found := re.search(r"http://\S+", said)):
                line = process.stdout.readline()
                assert line, said
                said += line
            process.url = found[0]
            yield process
        finally:
            process.kill()
