"""How long `task=plan` takes for GPT-3 175B on 1,024 devices, in a fresh process each time."""

import argparse
import statistics
import subprocess
import sys
import time

GPT3 = (
    *("model.layers=96", "model.hidden=12288", "model.heads=96", "model.vocab_size=50257"),
    *("data.seq_len=2048", "train.global_batch=1536", "precision=bf16"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*", default=[*GPT3, "plan.devices=1024"])
    arguments = parser.parse_args()
    seconds = []
    for _ in range(arguments.repeats):
        started = time.perf_counter()
        command = [sys.executable, "-m", "runner", "task=plan", *arguments.overrides]
        plan = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        seconds.append(time.perf_counter() - started)
    print(plan)
    print(
        f"median {statistics.median(seconds):.1f} s, from {min(seconds):.1f} to {max(seconds):.1f}"
    )


if __name__ == "__main__":
    main()
