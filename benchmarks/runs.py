"""Running the real command in a fresh process, and comparing runs that took turns."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

WARM_UP = 3
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

Figures = Mapping[str, float]


def torchrun(python: str, ranks: int) -> list[str]:
    meet = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meet]


def output_of(command: Sequence[str], **environment: str) -> str:
    result = subprocess.run(
        command, env=os.environ | LOOPBACK | environment, capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(
            f"{' '.join(command)} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}"
        )
    return result.stdout


def rows_of(*overrides: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        output_of([sys.executable, "-m", "runner", f"run_dir={folder}", *overrides])
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def figures_of(*overrides: str) -> Figures:
    """The medians of a run's timings after warm-up, and its peak memory."""
    rows = rows_of(*overrides)[WARM_UP:]
    timings = [key for key in rows[0] if key.startswith("perf/")]
    medians = {key[5:]: statistics.median(row[key] for row in rows) for key in timings}
    medians["step_s"] += medians["logging_s"]  # which happens between steps
    return medians | {"memory_mib": rows[-1]["perf/peak_memory_mib"]}


def in_turns(
    entrants: Mapping[str, Callable[[], Figures]], rounds: int
) -> dict[str, list[Figures]]:
    """Run each entrant once a round, so that a slow spell of the machine hits them all."""
    results: dict[str, list[Figures]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, run in entrants.items():
            results[name].append(run())
    return results


def ratios(results: Mapping[str, list[Figures]], key: str, top: str, bottom: str) -> list[float]:
    return [a[key] / b[key] for a, b in zip(results[top], results[bottom], strict=True)]


def show(name: str, values: Sequence[float], form: str = ".2f") -> None:
    """The median, and the range over the rounds."""
    spread = f"({min(values):{form}} to {max(values):{form}})"
    print(f"{name:<64} {statistics.median(values):>8{form}}  {spread}", flush=True)
