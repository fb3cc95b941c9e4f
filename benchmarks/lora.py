"""LoRA on SmolLM2-135M-Instruct: `+exp=chat_lora` beside TRL's SFTTrainer with peft, on a CPU.

All train rank-8 adapters on every linear layer of the blocks, on the same conversations of about
20 to 400 tokens. Speed is in real tokens a second, without padding, over a few steps a round.

python -m benchmarks.lora [--rounds N] [--trl-fp32] [OVERRIDE ...]
"""

import argparse
import functools
import itertools
import json
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.runs import Figures, in_turns, output_of, ratios, show
from runner.tokenizers.files import fetch_tokenizer
from runner.tokenizers.repository import open_repository
from runner.weights.sources.pretrained import fetch_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("the", "small", "old", "cat", "dog", "house", "river", "sees", "finds", "near", "and")
OURS = ("+exp=chat_lora", "device=cpu", "train.steps=1", "data.split=[1,0,0]")
TRL = {
    "TRL": {"max_steps": 2},
    # It joins a packed batch into one row, whose attention is quadratic on a CPU. So this is much
    # faster than its default batch of 8.
    "TRL with packing": {"max_steps": 3, "packing": True, "per_device_train_batch_size": 1},
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # or TRL reports each run


def write_records(path: Path, count: int = 400) -> None:
    """Each word is a token, and the chat template adds 17 more."""
    rng, lines = random.Random(0), []
    for _ in range(count):
        words = rng.choices(WORDS, k=rng.randint(3, 383))
        cut = len(words) // 3
        turns = {"system": ["Answer"], "user": words[:cut], "assistant": words[cut:]}
        messages = [{"role": role, "content": " ".join(text)} for role, text in turns.items()]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.write_text("".join(lines))


def lockstep(model: Path, records: Path, overrides: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", *OURS, f"run_dir={folder}", *overrides]
        output_of([*command, f"model.pretrained={model}", f"data.path={records}"])
        rows = [*map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())]
        log = Path(folder, "logs/rank_0.log").read_text()
        saved = sum(file.stat().st_size for file in Path(folder).glob("checkpoints/*/**/*"))
    real = float(re.search(r"([\d.]+)% full", log)[1]) / 100
    seconds = sum(row["perf/step_s"] + row["perf/logging_s"] for row in rows)
    return {
        "tokens_per_s": real * rows[-1]["tokens"] / seconds,
        "memory_mib": rows[-1]["perf/peak_memory_mib"],
        "bf16": ", bf16)" in log,
        "checkpoint_mb": saved / 1e6,
    }


def trl(model: Path, records: Path, settings: dict[str, object], seeds: Iterator[int]) -> Figures:
    """Each round has another seed, as a few batches say little about the share of padding."""
    script, settings = Path(__file__).with_name("lora_trl.py"), settings | {"seed": next(seeds)}
    command = [sys.executable, str(script), str(model), str(records), json.dumps(settings)]
    return json.loads(output_of(command, **OFFLINE).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl-fp32", action="store_true", help="in place of its default, bf16")
    parser.add_argument("overrides", nargs="*", help="for Lockstep, such as precision=bf16")
    options = parser.parse_args()
    fetch_tokenizer(open_repository(MODEL))
    model = fetch_weights(MODEL)[0].parent
    with tempfile.TemporaryDirectory() as folder:
        write_records(records := Path(folder, "chats.jsonl"))
        entrants = {"Lockstep": functools.partial(lockstep, model, records, options.overrides)}
        for name, settings in TRL.items():
            chosen = settings | ({"bf16": False} if options.trl_fp32 else {})
            entrants[name] = functools.partial(trl, model, records, chosen, itertools.count())
        results = in_turns(entrants, options.rounds)

    for name, runs in results.items():
        label = f"{name} in {'bf16' if runs[0]['bf16'] else 'fp32'}"
        show(f"{label}, real tokens/s", [run["tokens_per_s"] for run in runs], ",.0f")
        show(f"{label}, peak MiB", [run["memory_mib"] for run in runs], ",.0f")
    for name in TRL:
        show(f"speed of Lockstep / {name}", ratios(results, "tokens_per_s", "Lockstep", name))
        show(f"memory of Lockstep / {name}", ratios(results, "memory_mib", "Lockstep", name))
    show("a checkpoint, MB", [run["checkpoint_mb"] for run in results["Lockstep"]], ".1f")


if __name__ == "__main__":
    main()
