"""The speed and memory of `+exp=chat_lora` on SmolLM2-135M-Instruct, on a CPU.

A round is one step on conversations of about 20 to 400 tokens. Speed is in real tokens a second,
without padding.

python -m benchmarks.lora [--rounds N] [OVERRIDE ...]
"""

import argparse
import json
import random
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import Figures, output_of, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("the", "small", "old", "cat", "dog", "house", "river", "sees", "finds", "near", "and")
OURS = ("+exp=chat_lora", "device=cpu", "train.steps=1", "data.split=[1,0,0]")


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


def one_round(records: Path, overrides: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", *OURS, f"run_dir={folder}", *overrides]
        output_of([*command, f"model.pretrained={MODEL}", f"data.path={records}"])
        rows = [*map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())]
        log = Path(folder, "logs/rank_0.log").read_text()
        saved = sum(file.stat().st_size for file in Path(folder).glob("checkpoints/*/**/*"))
    real = float(re.search(r"([\d.]+)% full", log)[1]) / 100
    seconds = sum(row["perf/step_s"] + row["perf/logging_s"] for row in rows)
    return {
        "tokens_per_s": real * rows[-1]["tokens"] / seconds,
        "memory_mib": rows[-1]["perf/peak_memory_mib"],
        "checkpoint_mb": saved / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="such as precision=bf16")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_records(records := Path(folder, "chats.jsonl"))
        runs = [one_round(records, options.overrides) for _ in range(options.rounds)]
    show("real tokens/s", [run["tokens_per_s"] for run in runs], ",.0f")
    show("peak MiB", [run["memory_mib"] for run in runs], ",.0f")
    show("a checkpoint, MB", [run["checkpoint_mb"] for run in runs], ".1f")


if __name__ == "__main__":
    main()
