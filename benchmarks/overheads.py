"""What launching, saving, half precision and long runs cost, and what FSDP saves."""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import LOOPBACK, Figures, figures_of, in_turns, ratios, rows_of, show, torchrun

W = ("+exp=workload_w", "device=cpu")
# 100 million parameters, and activations of a few MiB.
WIDE = (
    "model.layers=8",
    "model.hidden=1024",
    "model.heads=8",
    "data.seq_len=16",
    "data.split=[1,0,0]",
    "device=cpu",
)


def launch(rounds: int) -> None:
    def until_first_step(start: list[str]) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *start,
                "-m",
                "runner",
                "+exp=gpt_tp2_pp2",
                "train.stop_at=1",
                f"run_dir={folder}",
            ]
            started, metrics = time.perf_counter(), Path(folder, "metrics.jsonl")
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(command, env=os.environ | LOOPBACK, **quiet) as process:
                while process.poll() is None:
                    with contextlib.suppress(FileNotFoundError):
                        if metrics.stat().st_size:
                            return {"s": time.perf_counter() - started}
                    time.sleep(0.01)
        raise SystemExit(f"{' '.join(command)} made no step")

    starts = {"ours": [sys.executable], "torchrun": torchrun(sys.executable, 4)}
    results = in_turns(
        {k: functools.partial(until_first_step, v) for k, v in starts.items()}, rounds
    )
    show("launch to first step on 4 ranks, seconds", [run["s"] for run in results["ours"]])
    show("launch to first step, ours / torchrun", ratios(results, "s", "ours", "torchrun"))


def precision(rounds: int) -> None:
    names = ("fp32", "bf16", "fp16")
    results = in_turns(
        {n: functools.partial(figures_of, *W, f"precision={n}") for n in names}, rounds
    )
    for name in names[1:]:
        show(f"step time, {name} / fp32", ratios(results, "step_s", name, "fp32"))


def memory(rounds: int) -> None:
    run = (
        *WIDE,
        "parallel.dp=4",
        "train.global_batch=4",
        "train.steps=4",
        "checkpoint.background=false",
    )
    engines = {"fsdp": "ddp=fsdp", "zero": "optim.zero=true"}
    results = in_turns(
        {k: functools.partial(figures_of, *run, v) for k, v in engines.items()}, rounds
    )
    show(
        "peak memory at dp=4 with FSDP, MiB a rank",
        [run["memory_mib"] for run in results["fsdp"]],
        ".0f",
    )
    show("peak memory at dp=4, FSDP / DDP with ZeRO", ratios(results, "memory_mib", "fsdp", "zero"))


def saving(rounds: int) -> None:
    def stall(background: bool) -> Figures:
        """The time that the loop spends on a save, and that with the next steps' slowdown."""
        run = (
            *WIDE[1:],
            "model.layers=4",
            "train.global_batch=16",
            "train.steps=27",
            "checkpoint.every=7",
        )
        rows = rows_of(*run, "launcher.threads=1", f"checkpoint.background={background}")
        usual = statistics.median(row["perf/step_s"] for row in rows[1:7])
        after = [rows[start : start + 6] for start in (7, 14, 21)]
        stalls = [steps[0]["perf/save_s"] for steps in after]
        slowdowns = [sum(row["perf/step_s"] - usual for row in steps) for steps in after]
        return {
            "stall": statistics.median(stalls),
            "lost": statistics.median(map(sum, zip(stalls, slowdowns, strict=True))),
        }

    results = in_turns({str(b): functools.partial(stall, b) for b in (True, False)}, rounds)
    show("a blocking save of 580 MiB, seconds", [run["stall"] for run in results["False"]])
    show("stall, background / blocking", ratios(results, "stall", "True", "False"))
    show(
        "stall and slower steps after it, background / blocking",
        ratios(results, "lost", "True", "False"),
    )


def flatness(rounds: int) -> None:
    run = (*W, "parallel.pp=2", "train.global_batch=4", "train.steps=200", "checkpoint.every=null")
    runs = [rows_of(*run) for _ in range(rounds)]

    def step_s(rows: list[dict[str, float]]) -> float:
        return statistics.median(row["perf/step_s"] for row in rows)

    show(
        "step time, steps 181-200 / 4-20",
        [step_s(rows[-20:]) / step_s(rows[3:20]) for rows in runs],
    )
    key = "perf/peak_memory_mib"
    show("peak memory, step 200 / step 20", [rows[-1][key] / rows[19][key] for rows in runs])


def main() -> None:
    parts = {part.__name__: part for part in (launch, precision, memory, saving, flatness)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.only or parts:
        parts[name](options.rounds)


if __name__ == "__main__":
    main()
