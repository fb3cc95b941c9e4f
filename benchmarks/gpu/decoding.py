"""The check of greedy decoding."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.gpu.comparisons import TOLERANCES, train_briefly, within
from benchmarks.gpu.workers import Result
from runner import api

# Of unequal lengths, and more than a batch, so that rows join while others are being decoded.
PROMPTS = ("a", "def main", "The quick brown", "for x in", "if", "import this, os", "class A")
BATCH_SIZE, NEW_TOKENS = 4, 12
# A wrong key must change the output. With the usual small weights attention is nearly uniform, and
# with a tied head an untrained model may be certain of its own input.
SENSITIVE = ("model.init_std=0.06", "model.tied=false")


def decodes_like_the_cpu(keys: Sequence[str], precision: str, folder: Path) -> Result:
    """The CPU scores the GPU's tokens in fp32, without a cache.

    Comparing two texts wouldn't do, as rounding may break a tie either way. Each token must have
    the CPU's log-probability and be as likely as its best one, relative to the range of the logits.
    """
    run, prompts, output = folder / "run", folder / "prompts.txt", folder / "texts.jsonl"
    train_briefly(run, keys, "fp32", "device=cpu", "train.steps=1", *SENSITIVE)
    prompts.write_text("\n".join(PROMPTS))
    settings = {"mode": "file", "input": prompts, "output": output, "logprobs": True}
    settings |= {"temperature": 0, "batch_size": BATCH_SIZE, "max_tokens": NEW_TOKENS}
    command = ["task=generate", f"checkpoint.load={run}", "device=cuda", f"precision={precision}"]
    api.run([*command, "launcher.threads=1", *(f"generate.{k}={v}" for k, v in settings.items())])

    cpu, differences = api.load(run, ["device=cpu", "precision=fp32"]), []
    for text, line in zip(PROMPTS, output.read_text("utf-8").splitlines(), strict=True):
        found, prompt = json.loads(line), cpu.tokenizer.encode(text, special=True)
        logits = cpu.model([[*prompt, *found["tokens"]]])[0, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(-1)[:, : cpu.tokenizer.vocab_size]  # the rest are padding
        chosen = logprobs.gather(-1, torch.tensor(found["tokens"])[:, None])[:, 0]
        least, best = logprobs.aminmax(dim=-1)
        errors = torch.maximum((torch.tensor(found["logprobs"]) - chosen).abs(), best - chosen)
        differences.append(errors / (best - least))
    return within(torch.cat(differences).max().item(), TOLERANCES[precision])
