"""Check CUDA against the CPU, then measure GPT-2 124M and a 1B Llama beside transformers."""

import argparse
import functools
import gc
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks.runs import WARM_UP, Figures, in_turns, ratios, show
from runner.__main__ import main as run_command
from runner.checkpoint.saving import Saver
from runner.tracking.metrics import read_metrics

STEPS = 10
TOLERANCES = {"fp32": 1e-4, "bf16": 2**-6, "fp16": 2**-9}


@dataclass(frozen=True)
class Workload:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn_hidden: int
    vocab_size: int
    seq_len: int
    micro_batch: int
    batch: int


WORKLOADS = {
    "GPT-2 124M": Workload("gpt", 12, 768, 12, 12, 3072, 50257, 1024, 16, 64),
    "Llama 1B": Workload("llama", 16, 2048, 32, 8, 8192, 128256, 2048, 4, 16),
}
SMALL = {
    "small GPT": Workload("gpt", 2, 64, 4, 4, 256, 300, 32, 2, 4),
    "small Llama": Workload("llama", 2, 64, 4, 2, 128, 300, 32, 2, 4),
}


def train(w: Workload, *overrides: str) -> list[dict[str, float]]:
    """In this process, so that later rounds reuse what the first compiled."""
    names = ("layers", "hidden", "heads", "kv_heads", "ffn_hidden", "vocab_size")
    model = [f"model={w.family}", "model.tied=true", *(f"model.{n}={getattr(w, n)}" for n in names)]
    batch = [
        f"data.seq_len={w.seq_len}",
        f"train.micro_batch={w.micro_batch}",
        f"train.global_batch={w.batch}",
    ]
    rest = [f"train.steps={STEPS}", "data.split=[1,0,0]", "wandb.mode=disabled", "optim.lr=1e-4"]
    _release_memory()
    # Without the last step's checkpoint, which for the Llama is 15 GB.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Saver, "save"):
        if run_command([*model, *batch, *rest, f"run_dir={folder}", *overrides]):
            raise SystemExit("training failed")
        return list(read_metrics(Path(folder)))


def check(device: str) -> bool:
    agrees = True
    for name, workload in SMALL.items():
        for precision, tolerance in TOLERANCES.items():
            run = functools.partial(train, workload, "model.dropout=0.1", f"precision={precision}")
            pairs = zip(run(f"device={device}"), run("device=cpu"), strict=True)
            worst = max(
                abs(a[key] / b[key] - 1)
                for a, b in pairs
                for key in ("train/loss", "train/grad_norm")
                if a[key] and b[key]
            )
            print(
                f"{name} in {precision}: {device} is within {worst:.1e} of the CPU "
                f"({tolerance:.1e} allowed)"
            )
            agrees &= worst <= tolerance
    return agrees


def ours(w: Workload, device: str) -> Figures:
    compiled = f"train.compile={device == 'cuda'}"
    rows = train(w, f"device={device}", "precision=bf16", compiled)[WARM_UP:]
    return {
        key: statistics.median(row.get(f"perf/{key}", 0) for row in rows)
        for key in ("tokens_per_s", "mfu")
    }


def theirs(w: Workload, device: str) -> Figures:
    shared = {"vocab_size": w.vocab_size, "use_cache": False, "tie_word_embeddings": True}
    shared |= {
        "num_hidden_layers": w.layers,
        "hidden_size": w.hidden,
        "num_attention_heads": w.heads,
    }
    if w.family == "gpt":
        config = transformers.GPT2Config(
            activation_function="gelu", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **shared
        )
    else:
        config = transformers.LlamaConfig(
            num_key_value_heads=w.kv_heads, intermediate_size=w.ffn_hidden, **shared
        )
    _release_memory()
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for _ in range(STEPS):
        started = time.perf_counter()
        for tokens in torch.randint(w.vocab_size, (w.batch, w.seq_len), device=device).split(
            w.micro_batch
        ):
            with torch.autocast(device, torch.bfloat16):
                loss = model(tokens, labels=tokens).loss * w.micro_batch / w.batch
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return {"tokens_per_s": w.batch * w.seq_len / statistics.median(seconds[WARM_UP:])}


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--rehearse", action="store_true", help="try the script: small models, CPU")
    options = parser.parse_args()
    device = "cpu" if options.rehearse else "cuda"
    if not options.rehearse and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU here; --rehearse tries the script without one")
    agrees = check(device)
    for name, workload in (SMALL if options.rehearse else WORKLOADS).items():
        entrants = {
            run.__name__: functools.partial(run, workload, device) for run in (ours, theirs)
        }
        results = in_turns(entrants, options.rounds)
        show(f"{name}, tokens/s", [run["tokens_per_s"] for run in results["ours"]], ",.0f")
        if results["ours"][0]["mfu"]:
            show(f"{name}, MFU", [run["mfu"] for run in results["ours"]], ".1%")
        show(f"{name}, speed / transformers", ratios(results, "tokens_per_s", "ours", "theirs"))
    raise SystemExit(0 if agrees else "CUDA and the CPU differ by more than rounding explains")


if __name__ == "__main__":
    main()
