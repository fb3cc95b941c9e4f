"""Running a mix's commands, and measuring how far its run is from the single process's."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.mixes.drawing import Mix, arguments_of
from benchmarks.mixes.features import STEPS, Settings
from runner.__main__ import main
from runner.tools.verify.comparison import SMALLEST_LOSS, SMALLEST_SHARE, TOLERANCES
from tests.support import last_checkpoint, metrics, saved_tensors

# Differences of log-probabilities, which keep the rounding of those however small they are.
OF_LOG_PROBS = ("_reward", "reward_margin", "logprob_gap", "/kl")


class Difference(NamedTuple):
    size: float  # relative; infinite if the two can't be compared
    where: str


def tolerance_of(mix: Mix) -> float:
    """What `task=verify` allows in a gradient, and so nothing under `train.exact`."""
    if "train.exact" in mix.settings:
        return 0.0
    return TOLERANCES[mix.settings.get("precision", "fp32")]


def run_mix(mix: Mix, folder: Path, inputs: Path) -> Difference:
    """The largest difference. A command that fails or is refused makes an infinite one."""
    for number, command in enumerate(mix.commands(folder, inputs), 1):
        if (status := main(arguments_of(command))) > 128:
            raise SystemExit(status)  # the command took a signal that was meant to end them all
        if status:
            return Difference(math.inf, f"command {number} exited with {status}")
        if problem := _not_as_asked(command):
            return Difference(math.inf, f"command {number} {problem}")
    return largest_difference(folder / "mixed", folder / "one")


def largest_difference(run: Path, reference: Path) -> Difference:
    """Over each metric of each step, and each tensor of the last checkpoint."""
    return max(*_metric_differences(run, reference), *_tensor_differences(run, reference))


def _not_as_asked(command: Settings) -> str | None:
    """Two runs would also agree if neither learned, or if both kept to one layout."""
    run_dir, last_step = Path(command["run_dir"]), int(command.get("train.stop_at", STEPS))
    rows = metrics(run_dir)
    if [row["step"] for row in rows if not row["train/skipped"]] != [*range(1, last_step + 1)]:
        return f"didn't update the weights in each step up to {last_step}"
    saved = json.loads((last_checkpoint(run_dir) / "manifest.json").read_text())["config"]
    for axis in ("parallel.tp", "parallel.cp", "parallel.pp", "parallel.dp"):
        if saved[axis] != int(command.get(axis, 1)):
            return f"ran with {axis}={saved[axis]}"
    return None


def _metric_differences(run: Path, reference: Path) -> Iterator[Difference]:
    for row, expected in zip(metrics(run), metrics(reference), strict=True):
        for name in row.keys() | expected.keys():
            where = f"{name} in step {row['step']}"
            if row.get(name) is None or expected.get(name) is None:
                yield Difference(math.inf, f"{where} is missing")
            else:
                size = max(abs(expected[name]), 1.0 if name.endswith(OF_LOG_PROBS) else 0.0)
                size = max(size, SMALLEST_LOSS if name == "train/loss" else 0.0)
                yield _relative(abs(row[name] - expected[name]), size, where)


def _tensor_differences(run: Path, reference: Path) -> Iterator[Difference]:
    """Weights, their average and the optimizer's state, which shows a gradient's scale too.

    Some tensors are zero but for rounding. So, as in `task=verify`, a difference is relative to its
    tensor or to a small share of all tensors of its kind, whichever is more.
    """
    found, expected = (saved_tensors(last_checkpoint(folder)) for folder in (run, reference))
    for name in found.keys() ^ expected.keys():
        yield Difference(math.inf, f"{name} is in only one of the checkpoints")
    by_kind: dict[str, list[str]] = defaultdict(list)
    for name in sorted(found.keys() & expected.keys()):
        by_kind[name.rpartition("/")[0]].append(name)
    for names in by_kind.values():
        floor = SMALLEST_SHARE * math.hypot(*(_norm(expected[name]) for name in names))
        for name in names:
            distance = _norm(found[name].double() - expected[name].double())
            yield _relative(distance, max(_norm(expected[name]), floor), name)


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.double()).item()


def _relative(distance: float, size: float, where: str) -> Difference:
    if distance == 0:
        return Difference(0.0, where)
    return Difference(distance / size if size > 0 and math.isfinite(distance) else math.inf, where)
