"""Check GPUs against the CPU, measure one rank beside transformers, and measure several ranks.

Everything goes into one JSON file, which is rewritten after each result.
"""

import argparse
import functools
import gc
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers

import runner
from benchmarks.runs import WARM_UP, Figures, in_turns, ratios, rows_of

STEPS = 10
TOLERANCES = {"fp32": 1e-4, "bf16": 2**-6, "fp16": 2**-9}
LAYOUTS = (
    "parallel.dp={n}",
    "parallel.dp={n} ddp=local optim.zero=true",
    "parallel.dp={n} ddp=fsdp",
    "parallel.tp=2 parallel.dp={half} parallel.sequence_parallel=true",
    "parallel.pp=2 parallel.dp={half}",
)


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
    """The metrics of a run in fresh processes."""
    names = ("layers", "hidden", "heads", "kv_heads", "ffn_hidden", "vocab_size")
    model = [f"model={w.family}", "model.tied=true", *(f"model.{n}={getattr(w, n)}" for n in names)]
    batch = [
        f"data.seq_len={w.seq_len}",
        f"train.micro_batch={w.micro_batch}",
        f"train.global_batch={w.batch}",
    ]
    rest = [f"train.steps={STEPS}", "data.split=[1,0,0]", "wandb.mode=disabled", "optim.lr=1e-4"]
    return rows_of(*model, *batch, *rest, *overrides)


def difference_from_cpu(w: Workload, precision: str, layout: str) -> dict[str, object]:
    run = functools.partial(train, w, "model.dropout=0.1", f"precision={precision}")
    pairs = zip(run("device=cuda", *layout.split()), run("device=cpu"), strict=True)
    worst = max(
        abs(a[key] / b[key] - 1)
        for a, b in pairs
        for key in ("train/loss", "train/grad_norm")
        if a[key] and b[key]
    )
    return {
        "difference": worst,
        "allowed": TOLERANCES[precision],
        "ok": worst <= TOLERANCES[precision],
    }


def ours(w: Workload, *layout: str) -> Figures:
    rows = train(w, "device=cuda", "precision=bf16", "train.compile=true", *layout)[WARM_UP:]
    return {
        key: statistics.median(row.get(f"perf/{key}", 0) for row in rows)
        for key in ("tokens_per_s", "mfu", "peak_memory_mib", "communication_s", "step_s")
    }


def theirs(w: Workload) -> Figures:
    try:
        return _transformers_loop(w, "cuda")
    finally:
        gc.collect()
        torch.cuda.empty_cache()  # our runs are other processes


def _transformers_loop(w: Workload, device: str) -> Figures:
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


def beside_transformers(w: Workload, rounds: int) -> dict[str, object]:
    entrants = {run.__name__: functools.partial(run, w) for run in (ours, theirs)}
    results = in_turns(entrants, rounds)
    return {"speed / transformers": ratios(results, "tokens_per_s", "ours", "theirs"), **results}


def describe_machine(ranks: int) -> dict[str, object]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "format": 1,
        "lockstep": runner.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "transformers": transformers.__version__,
        "gpus": [f"{gpu.name}, {gpu.total_memory >> 30} GiB" for gpu in gpus],
        "ranks": ranks,
        "communication": "NCCL" if ranks <= len(gpus) else "through the host, on shared GPUs",
    }


def measurements(small: bool, ranks: int, rounds: int) -> dict[str, Callable[[], object]]:
    layouts = [layout.format(n=ranks, half=ranks // 2) for layout in LAYOUTS]
    plan: dict[str, Callable[[], object]] = {}
    for name, workload in SMALL.items():
        workload = replace(workload, batch=workload.batch * ranks)
        cases = [*((p, "") for p in TOLERANCES), *(("fp32", layout) for layout in layouts)]
        for precision, layout in cases:
            check = functools.partial(difference_from_cpu, workload, precision, layout)
            plan[f"check: {name}, {precision}, {layout or 'one rank'}"] = check
    workloads = SMALL if small else WORKLOADS
    for name, workload in workloads.items():
        plan[f"speed: {name}, one rank"] = functools.partial(beside_transformers, workload, rounds)
    # Ranks that share a GPU also share its memory, so they get the smaller model.
    name = list(workloads)[-1 if ranks <= torch.cuda.device_count() else 0]
    workload = replace(workloads[name], batch=workloads[name].batch * ranks)
    for layout in layouts:
        plan[f"speed: {name}, {layout}"] = functools.partial(ours, workload, *layout.split())
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/bench-gpu.json"))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ranks", type=int, help="an even number; by default one for each GPU")
    parser.add_argument("--only", default="", help="only the results with this in their name")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script")
    parser.add_argument("--rehearse", action="store_true", help="--small, on emulated GPUs")
    options = parser.parse_args()
    if options.rehearse:
        arguments = [argument for argument in sys.argv[1:] if argument != "--rehearse"]
        emulated = ["-m", "tests.cuda.emulator", "-m", "benchmarks.gpu", "--small", "--ranks=2"]
        os.execv(sys.executable, [sys.executable, *emulated, *arguments])
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU here; --rehearse tries the script without one")
    ranks = options.ranks or max(2, torch.cuda.device_count() // 2 * 2)
    if ranks < 2 or ranks % 2:
        parser.error("--ranks must be a positive, even number")
    results: dict[str, object] = {}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name, measure in measurements(options.small, ranks, options.rounds).items():
        if options.only in name:
            try:
                results[name] = measure()
            except (SystemExit, RuntimeError) as failure:  # the other results are still of use
                results[name] = {"ok": False, "error": str(failure)}
            print(f"{name}: {results[name]}", flush=True)
            options.out.write_text(json.dumps(describe_machine(ranks) | results, indent=1) + "\n")
    if not results:
        parser.error(f"no result has {options.only!r} in its name")
    print(f"wrote {options.out}")
    failed = [name for name, r in results.items() if isinstance(r, dict) and not r.get("ok", True)]
    raise SystemExit(f"failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
