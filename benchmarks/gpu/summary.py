"""Results in words."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.gpu.speed import OURS, PEER
from benchmarks.gpu.workers import Result

KERNELS_SHOWN = {OURS: 8, PEER: 3}
KERNEL_NAME_WIDTH = 84


def headline(name: str, result: Result) -> str:
    return f"{'ok' if result['ok'] else 'FAILED':<6}  {name}: {_figures(result)}"


def summary(content: Mapping[str, Any]) -> Iterator[str]:
    """The lines for a whole results file."""
    setup = content["setup"]
    yield f"{len(setup['gpus'])} × {setup['gpus'][0]}, PyTorch {setup['torch']}"
    if setup["rehearsal"]:
        yield "A REHEARSAL: it doesn't qualify the machine, and its timings mean nothing."
    for part, entry in content["parts"].items():
        results = entry["results"]
        passed = sum(result["ok"] for result in results.values())
        yield f"\n{part}: {passed} of {len(results)} passed, {entry['seconds']:.0f} s"
        for name, result in results.items():
            if part != "checks" or not result["ok"]:
                yield headline(name, result)
            for entrant in (e for e in KERNELS_SHOWN if "profile" in result.get(e, ())):
                yield from _profile(entrant, result[entrant])


def _figures(result: Result) -> str:
    words = []
    if "difference" in result:
        found = "not finite" if result["difference"] is None else f"{result['difference']:.1e}"
        words.append(f"difference {found}, allowed {result['allowed']:.1e}")
    if "tokens_per_s" in result:
        words.append(f"{result['tokens_per_s']:,.0f} tokens/s")
    if "mfu" in result:
        words.append(f"MFU {result['mfu']:.1%}")
    if "micro_batch" in result:
        words.append(f"micro-batch {result['micro_batch']}")
    if "error" in result:
        words.append(result["error"])
    if ratios := result.get("ratios"):
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        words.append(f"{statistics.median(ratios):.2f} ({spread}) times as fast as {PEER}")
    entrants = (f"\n{'':8}{e}: {_figures(result[e])}" for e in (OURS, PEER) if e in result)
    return ", ".join(words) + "".join(entrants)


def _profile(entrant: str, figures: Result) -> Iterator[str]:
    profile = figures["profile"]
    busy = profile["kernels_s"] / statistics.median(turn["step_s"] for turn in figures["rounds"])
    yield f"{'':8}{entrant}'s {profile['launches']:,} kernels fill {busy:.0%} of a step:"
    for kernel in profile["top"][: KERNELS_SHOWN[entrant]]:
        yield f"{kernel['share']:>15.1%}  {kernel['name'][:KERNEL_NAME_WIDTH]}"
