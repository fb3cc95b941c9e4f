"""A dp that doesn't divide the micro-batches: a step against one whose shares are all as full.

At dp=2, three micro-batches leave the fullest rank two, as four do, so the ratio should be 1.
"""

import argparse
import functools

from benchmarks.runs import figures_of, in_turns, ratios, show

MICRO_BATCH = 4
ENGINES = {
    "ddp=torch": ("ddp=torch",),
    "ddp=local": ("ddp=local",),
    "ddp=fsdp": ("ddp=fsdp",),
    "train.exact": ("train.exact=true", "train.exact_max_tp=1"),
}


def cost(name: str, count: int, rounds: int, device: str) -> None:
    common = "+exp=workload_w", "parallel.dp=2", f"train.micro_batch={MICRO_BATCH}"
    run = functools.partial(figures_of, *common, *ENGINES[name], f"device={device}")
    entrants = {
        shares: functools.partial(run, f"train.global_batch={MICRO_BATCH * micro_batches}")
        for shares, micro_batches in (("uneven", count), ("even", count + 1))
    }
    found = ratios(in_turns(entrants, rounds), "step_s", "uneven", "even")
    show(f"{name}: step time with {count} micro-batches / with {count + 1}", found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--micro-batches", nargs="+", type=int, choices=(3, 5, 7), default=[3, 5])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for name in arguments.engines:
        for count in arguments.micro_batches:
            cost(name, count, arguments.rounds, arguments.device)


if __name__ == "__main__":
    main()
