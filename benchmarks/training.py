"""Training speed and memory on workload W, beside transformers and DeepSpeed."""

import argparse
import functools
import json
import os
from pathlib import Path

from benchmarks.runs import Figures, figures_of, in_turns, output_of, ratios, show, torchrun

TOKENS_A_STEP = 16 * 256
OURS = {
    "one process": (),
    "dp2 with ZeRO": ("parallel.dp=2", "optim.zero=true"),
    "tp2": ("parallel.tp=2",),
    "pp2": ("parallel.pp=2", "train.micro_batch=2"),
    "one process with EMA": ("ema.decay=0.999",),
}
PEERS = {
    "transformers": (1, "transformers_loop"),
    "transformers with our allocator": (1, "transformers_loop", "--keep-memory"),
    "DeepSpeed ZeRO-1": (2, "deepspeed_zero"),
    "DeepSpeed pipeline": (2, "deepspeed_pipeline"),
}
# Runs that are compared follow each other, since a machine's speed drifts within minutes.
ORDER = (
    "transformers",
    "one process",
    "transformers with our allocator",
    "one process with EMA",
    "DeepSpeed ZeRO-1",
    "dp2 with ZeRO",
    "tp2",
    "pp2",
    "DeepSpeed pipeline",
)


def peer(python: str, ranks: int, *arguments: str) -> Figures:
    start = torchrun(python, ranks) if ranks > 1 else [python]
    path = (
        f"{Path(python).parent.absolute()}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed runs ninja
    )
    command = [*start, str(Path(__file__).with_name("peers.py")), *arguments]
    output = output_of(command, DS_ACCELERATOR="cpu", PATH=path)
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"step_s"')))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers_python", help="the Python of an environment with the peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one-process", action="store_true", help="only it and transformers")
    options = parser.parse_args()
    ours = functools.partial(figures_of, "+exp=workload_w", "device=cpu")
    entrants = {name: functools.partial(ours, *overrides) for name, overrides in OURS.items()}
    entrants |= {
        name: functools.partial(peer, options.peers_python, *how) for name, how in PEERS.items()
    }
    names = ORDER[:3] if options.one_process else ORDER
    results = in_turns({name: entrants[name] for name in names}, options.rounds)

    for name, runs in results.items():
        show(f"{name}, tokens/s", [TOKENS_A_STEP / run["step_s"] for run in runs], ",.0f")
        show(f"{name}, MiB a rank", [run["memory_mib"] for run in runs], ",.0f")
    for us, them in (
        ("one process", "transformers"),
        ("one process", "transformers with our allocator"),
        ("dp2 with ZeRO", "DeepSpeed ZeRO-1"),
        ("pp2", "DeepSpeed pipeline"),
        ("tp2", "dp2 with ZeRO"),
    ):
        if us in results:
            show(f"speed of {us} / {them}", ratios(results, "step_s", them, us))
    show(
        "memory of one process / transformers",
        ratios(results, "memory_mib", "one process", "transformers"),
    )
    if options.one_process:
        return
    extras = [
        (run["logging_s"] + run["clip_s"] + run["ema_s"]) / run["step_s"]
        for run in results["one process with EMA"]
    ]
    show("logging, wandb, clipping and EMA, of a step", extras, ".1%")


if __name__ == "__main__":
    main()
