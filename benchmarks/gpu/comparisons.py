"""Checks that compare training runs: the GPU's with the CPU's, or with each other."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch._inductor.config

from benchmarks.gpu.training import Rows, train
from benchmarks.gpu.workers import Result

STEPS = 4
# In half precision, two units in the last place: autocast and the CPU round at other points.
TOLERANCES = {"fp32": 1e-4, "bf16": 2**-6, "fp16": 2**-9}


def within(difference: float, allowed: float) -> Result:
    """A difference that isn't finite is recorded as null, for which JSON has a word."""
    finite = difference if math.isfinite(difference) else None
    return {"ok": difference <= allowed, "difference": finite, "allowed": allowed}


def train_briefly(run_dir: Path, keys: Sequence[str], precision: str, *where: str) -> Rows:
    """A few steps, by default uncompiled on a GPU. Checks run side by side, with one core each."""
    torch._inductor.config.compile_threads = 1
    run = [f"train.steps={STEPS}", "optim.lr=1e-3", "schedule.warmup_steps=0", "launcher.threads=1"]
    run += ["diagnostics.every=2", "device=cuda", "train.compile=false", f"precision={precision}"]
    # With its usual epsilon, AdamW's first updates are the gradient's signs, which rounding flips.
    run.append("optim.eps=1e-3")
    if precision == "fp16":  # the default scale may overflow by design, which would skip steps
        run.append("precision.loss_scale.initial=1024")
    return train(run_dir, *run, *keys, *where)


def like_the_cpu(
    keys: Sequence[str], precision: str, on_gpu: Sequence[str], folder: Path
) -> Result:
    rows = train_briefly(folder / "gpu", keys, precision, *on_gpu)
    return _compare_with_the_cpu(rows, keys, precision, folder)


def resumes(keys: Sequence[str], precision: str, on_gpu: Sequence[str], folder: Path) -> Result:
    """A deterministic run that stops halfway has the bits of one that doesn't."""
    where = (*on_gpu, "train.deterministic=true")
    whole = train_briefly(folder / "whole", keys, precision, *where)
    train_briefly(folder / "resumed", keys, precision, *where, f"train.stop_at={STEPS // 2}")
    resumed = train_briefly(folder / "resumed", keys, precision, *where)
    _require_equal_bits(resumed, whole, "the resumed run")
    return _compare_with_the_cpu(resumed, keys, precision, folder)


def is_exact(keys: Sequence[str], precision: str, layout: Sequence[str], folder: Path) -> Result:
    """Under `train.exact` a layout has one rank's bits. The rows include the weights' checksum."""
    keys = (*keys, "train.exact=true")
    alone = train_briefly(folder / "alone", keys, precision)
    split = train_briefly(folder / "split", keys, precision, *layout)
    _require_equal_bits(split, alone, "the layout")
    return _compare_with_the_cpu(split, keys, precision, folder)


def _compare_with_the_cpu(rows: Rows, keys: Sequence[str], precision: str, folder: Path) -> Result:
    """The largest relative difference in the loss, or in the gradient norm of a layer or of all."""
    expected = train_briefly(folder / "cpu", keys, precision, "device=cpu")
    difference, where = max(
        (abs(row[name] / value - 1), f"{name} of step {row['step']}")
        for row, other in zip(rows, expected, strict=True)
        for name, value in other.items()
        if name == "train/loss" or name.endswith("/grad_norm")
    )
    return within(difference, TOLERANCES[precision]) | {"largest in": where}


def _require_equal_bits(rows: Rows, expected: Rows, what: str) -> None:
    for row, other in zip(rows, expected, strict=True):
        for name, value in other.items():
            if not name.startswith("perf/") and row[name] != value:
                raise ArithmeticError(
                    f"{what} has {name}={row[name]} in step {row['step']}, and not {value}"
                )
