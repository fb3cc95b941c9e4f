"""Qualify a GPU machine: check it against the CPU, and measure it beside transformers.

Each result is added to one JSON file as it arrives. The exit status is 1 if any of them failed.
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks.gpu import layouts, machine, workers
from benchmarks.gpu.checks import checks
from benchmarks.gpu.results import ResultsFile
from benchmarks.gpu.speed import Contests
from benchmarks.gpu.summary import headline, summary
from benchmarks.gpu.workloads import SMALL, WORKLOADS

PARTS = ("checks", "speed", "layouts")
GIB_FOR_A_CHECK = 4  # of GPU memory: up to four ranks' CUDA contexts, and their tiny models

T = TypeVar("T")
Results = Iterator[tuple[str, workers.Result]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)}; the last by default on several GPUs")
    add("--out", type=Path, default=Path("outputs/bench-gpu.json"))
    add("--only", action="append", metavar="TEXT", help="only results with this in their name")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for Lockstep's timed runs")
    add("--rounds", type=int, default=3, help="turns of Lockstep and of its peer")
    add("--ranks", type=int, help="an even number; by default one for each GPU")
    add("--patience", type=float, default=240, metavar="SECONDS", help="for a process that hangs")
    add("--small", action="store_true", help="tiny models, to try the command")
    add("--rehearse", action="store_true", help="--small, on emulated GPUs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; the parts are {', '.join(PARTS)}")
    if options.ranks is not None and (options.ranks < 2 or options.ranks % 2):
        parser.error("--ranks must be a positive, even number")
    if options.rounds < 1 or options.patience <= 0:
        parser.error("--rounds and --patience must be positive")
    if options.out.is_dir():
        parser.error(f"--out={options.out} is a folder; name a file")
    return options


def start_parts(options: argparse.Namespace, cleanup: contextlib.ExitStack) -> dict[str, Results]:
    """The parts that have anything to do. Each runs while its results are read."""
    gpus = machine.gpus()
    ranks = options.ranks or max(2, len(gpus) // 2 * 2)
    asked = options.parts or (PARTS if len(gpus) > 1 or options.ranks else PARTS[:2])
    workloads, parts = SMALL if options.small else WORKLOADS, dict[str, Results]()

    def chosen(part: str, named: Mapping[str, T]) -> dict[str, T]:
        texts = (options.only or [""]) if part in asked else []
        return {name: item for name, item in named.items() if any(text in name for text in texts)}

    if works := chosen("checks", checks(ranks, small=options.small)):
        room = (gpus[0].total_memory >> 30) // GIB_FOR_A_CHECK
        at_once = max(1, min(machine.cores(), room))
        parts["checks"] = workers.results_of(works, at_once, options.patience)
    named = {" ".join([f"speed: {name}", *options.set]): w for name, w in workloads.items()}
    if contested := chosen("speed", named):
        contests = Contests(contested, options.set, options.rounds, options.patience)
        cleanup.callback(contests.close)
        parts["speed"] = contests.results()
    if works := chosen("layouts", layouts.measurements(workloads, ranks, options.set)):
        parts["layouts"] = workers.results_of(works, 1, options.patience)
    for results in parts.values():
        cleanup.callback(results.close)
    return parts


def main() -> int | str:
    options = parse_arguments()
    if options.rehearse:
        arguments = [argument for argument in sys.argv[1:] if argument != "--rehearse"]
        emulated = ["-m", "tests.cuda.emulator", "-m", "benchmarks.gpu", "--small", "--ranks=2"]
        os.execv(sys.executable, [sys.executable, *emulated, *arguments])
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU here; --rehearse tries the command without one"
    workers.start_server()
    file, passed = ResultsFile(options.out, machine.describe(small=options.small)), {}
    with contextlib.ExitStack() as cleanup:
        for part, results in start_parts(options, cleanup).items():
            started = time.monotonic()
            for name, result in results:
                content = file.add(part, name, result, time.monotonic() - started)
                if passed.get(name) != result["ok"]:
                    print(headline(name, result), flush=True)
                passed[name] = result["ok"]
    if not passed:
        return f"no result has {' or '.join(map(repr, options.only))} in its name"
    print("", *summary(content), f"\nwrote {options.out}", sep="\n")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
