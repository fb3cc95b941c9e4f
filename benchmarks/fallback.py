"""A training step of the fallback, against a plain `transformers` loop on the same model.

python -m benchmarks.fallback [--types TYPE ...] [--large] [--bf16]

The loop has fused AdamW and clipping, as `Trainer` does. It runs with the stock allocator, and with
our settings for it. Each run is a fresh process, and they take turns.
"""

import argparse
import ctypes
import functools
import json
import statistics
import sys
import tempfile
import time

import torch
import transformers

from benchmarks.runs import WARM_UP, Figures, figures_of, in_turns, output_of, ratios, show
from tests.support.any_architecture import tiny_config

TYPES = ("phi3", "granite", "gemma2", "gpt_oss", "qwen3_next")
STEPS, SEQUENCE = 8, 256
# The width, the vocabulary and the batch.
SMALL, LARGE = (256, 8192, 16), (1024, 32000, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loop", help=argparse.SUPPRESS)
    parser.add_argument("--keep-memory", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    hidden, vocabulary, batch = LARGE if options.large else SMALL
    if options.loop:
        print(json.dumps(plain_loop(options.loop, batch, options.bf16, options.keep_memory)))
        return
    for model_type in options.types:
        with tempfile.TemporaryDirectory() as folder:
            save_model(model_type, hidden, vocabulary, folder)
            loop = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--loop={folder}"]
            ours = [f"model.pretrained={folder}", "data.tokenizer=byte", "device=cpu"]
            ours += [f"data.seq_len={SEQUENCE}", f"train.global_batch={batch}"]
            ours += [f"train.steps={STEPS}", f"precision={'bf16' if options.bf16 else 'fp32'}"]
            entrants = {
                "stock": functools.partial(figures_in, loop),
                "ours": functools.partial(figures_of, *ours),
                "tuned": functools.partial(figures_in, [*loop, "--keep-memory"]),
            }
            results = in_turns(entrants, options.rounds)
        for loop_name in ("stock", "tuned"):
            speeds = ratios(results, "step_s", loop_name, "ours")
            show(f"{model_type}: our speed over the {loop_name} loop's", speeds)


def save_model(model_type: str, hidden: int, vocabulary: int, folder: str) -> None:
    known = tiny_config(model_type).to_dict()
    heads = hidden // 64
    sizes = {"hidden_size": hidden, "vocab_size": vocabulary, "head_dim": 64}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
    sizes |= {name: hidden for name in known if name.endswith("intermediate_size")}
    sizes |= {"intermediate_size": hidden if "num_experts_per_tok" in known else 3 * hidden}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    sizes |= {"max_position_embeddings": SEQUENCE, "sliding_window": SEQUENCE // 2}
    config = tiny_config(model_type, **{n: size for n, size in sizes.items() if known.get(n)})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def figures_in(command: list[str]) -> Figures:
    return json.loads(output_of(command).splitlines()[-1])


def plain_loop(folder: str, batch: int, bf16: bool, keep_memory: bool) -> Figures:
    if keep_memory:
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    optimizer, seconds = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(STEPS):
        started, tokens = time.perf_counter(), torch.randint(256, (batch, SEQUENCE))
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return {"step_s": statistics.median(seconds[WARM_UP:])}


if __name__ == "__main__":
    main()
