"""Which metrics are charted, in what order and under what names: in the report and in wandb."""

import fnmatch
from collections.abc import Iterable
from typing import Literal, NamedTuple

# `loss` lets a run that diverged leave the chart, and `zero` starts the axis at 0.
Scale = Literal["loss", "log", "zero"]


class Panel(NamedTuple):
    key: str
    title: str
    scale: Scale = "zero"


RANKS = "perf/ranks"  # the report charts it only if it changed in some run
TIMINGS = "Time within a step"  # many charts that are seldom needed, so they start folded
LAYERS = "Layers"  # the report draws all layers in one chart for each kind of statistic
# A key goes to the first panel that it matches. A pattern gives a panel for each such key.
SECTIONS = {
    "Loss": [
        Panel("train/loss", "Training loss", "loss"),
        Panel("valid/loss", "Validation loss", "loss"),
        Panel("valid/ema_loss", "Validation loss of the EMA", "loss"),
        Panel("valid/*loss", "", "loss"),
        Panel("valid/*cross_entropy", "", "loss"),
    ],
    "Objective": [Panel("train/*reward*", ""), Panel("valid/*", "")],
    "Benchmarks": [Panel("eval/*", "")],
    "Optimizer": [
        Panel("train/grad_norm", "Gradient norm", "log"),
        Panel("train/lr", "Learning rate"),
        Panel("train/loss_scale", "Loss scale", "log"),
        Panel("train/skipped", "Skipped steps"),
    ],
    "Throughput and memory": [
        Panel("perf/tokens_per_s", "Tokens a second"),
        Panel("perf/step_s", "Seconds a step"),
        Panel(RANKS, "Ranks"),
        Panel("perf/gpu_hours", "GPU-hours"),
        Panel("perf/rank_hours", "Rank-hours"),
        Panel("perf/peak_memory_mib", "Peak MiB"),
        Panel("perf/mfu", "Model FLOPs utilisation"),
        Panel("perf/flops_per_s", "FLOPs a second"),
        Panel("perf/slowest_rank", "Slowest rank"),
    ],
    TIMINGS: [Panel("perf/*", "")],
    LAYERS: [Panel("layers/*", "", "log")],
    "Model": [
        Panel("train/z_loss", "Z-loss", "log"),
        Panel("moe/balance_loss", "Balance loss of the experts"),
        Panel("moe/max_load", "Load of the busiest expert"),
        Panel("moe/*", ""),
    ],
    "Other metrics": [Panel("*", "")],
}
NOT_CHARTED = ("step", "samples", "tokens", "flops", "parameters", "train/checksum", "test/loss")
MOST_PER_SECTION = 24

# What to expect of a run that has logged nothing yet.
USUAL_KEYS = (
    *("train/loss", "valid/loss", "valid/ema_loss"),
    *("train/grad_norm", "train/lr", "train/loss_scale", "train/skipped"),
    *("perf/tokens_per_s", "perf/step_s", RANKS, "perf/peak_memory_mib"),
)


def panels_for(keys: Iterable[str]) -> dict[str, list[Panel]]:
    """The sections that have a panel for any of `keys`."""
    left, sections = sorted(set(keys) - set(NOT_CHARTED)), {}
    for name, patterns in SECTIONS.items():
        panels = []
        for pattern in patterns:
            matched = fnmatch.filter(left, pattern.key)
            panels += [Panel(key, pattern.title or key, pattern.scale) for key in matched]
            left = sorted(set(left) - set(matched))
        if panels:
            sections[name] = panels[:MOST_PER_SECTION]
    return sections
