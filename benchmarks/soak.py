"""Kill a random rank at random moments, and check that the run ends as an unbroken one does."""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from runner.__main__ import main as run_command
from runner.checkpoint.finding import peek

RUN = (
    *("parallel.pp=2", "parallel.dp=2", "optim.zero=true", "device=cpu", "wandb.mode=disabled"),
    *("model.layers=2", "model.hidden=32", "model.dropout=0.1", "data.seq_len=16"),
    *(
        "train.global_batch=8",
        "ema.decay=0.9",
        "eval.every=5",
        "eval.batches=1",
        "eval.fixed=false",
    ),
    *("checkpoint.every=2", "checkpoint.keep=2"),
)
RANKS = 4
STEPS_A_KILL = 4
SPARE_STEPS = 12


@dataclass(frozen=True)
class Outcome:
    kills: int
    mid_save: int  # the kills that left a checkpoint half written or half removed
    same_metrics: bool
    same_state: bool


def soak(folder: Path, kills: int, seed: int) -> Outcome:
    chance = random.Random(seed)
    command = [*RUN, f"train.steps={kills * STEPS_A_KILL + SPARE_STEPS}"]
    unbroken, broken = folder / "unbroken", folder / "broken"
    assert run_command([*command, f"run_dir={unbroken}"]) == 0
    killed = mid_save = 0
    for step in sorted(chance.randrange(kills * STEPS_A_KILL) for _ in range(kills)):
        over = threading.Event()
        killer = threading.Thread(
            target=_kill, args=(broken, step, random.Random(chance.random()), over)
        )
        killer.start()
        killed += run_command([*command, f"run_dir={broken}"]) == 1
        over.set()
        killer.join()
        mid_save += _is_saving(broken)
    assert run_command([*command, f"run_dir={broken}"]) == 0
    return Outcome(
        killed, mid_save, _rows(broken) == _rows(unbroken), _state(broken) == _state(unbroken)
    )


def _kill(run_dir: Path, step: int, chance: random.Random, over: threading.Event) -> None:
    """Kill while the ranks start and load, during a save, or at any moment after `step`."""

    def wait_until(condition) -> None:
        while not condition() and not over.wait(0.001):
            pass

    wait_until(lambda: len(_ranks()) >= RANKS)
    victims = _ranks()
    moment = chance.choices(["start", "save", "step"], [1, 5, 4])[0]
    if moment != "start":
        wait_until(lambda: not _is_saving(run_dir))  # what the last kill left is cleared away
        wait_until(lambda: _steps(run_dir) > step)
    if moment == "save":
        wait_until(lambda: _is_saving(run_dir))
    if not over.wait(chance.uniform(0, 0.4 if moment == "start" else 0.08)):
        os.kill(chance.choice(victims).pid, signal.SIGKILL)


def _ranks() -> list[multiprocessing.process.BaseProcess]:
    """The calling process may have other children, which must be left alone."""
    return [child for child in multiprocessing.active_children() if child.name.startswith("rank ")]


def _is_saving(run_dir: Path) -> bool:
    return any(run_dir.glob("checkpoints/.*.unfinished"))


def _steps(run_dir: Path) -> int:
    try:
        return (run_dir / "metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def _rows(run_dir: Path) -> list[dict]:
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [{key: row[key] for key in row if not key.startswith("perf/")} for row in rows]


def _state(run_dir: Path) -> dict[str, bytes]:
    """The last checkpoint's weights, optimizer state and EMA, as PyTorch reads them."""
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(peek("run_dir", str(run_dir)).folder, run_dir / "state.pt")
    return {key: t.numpy().tobytes() for key, t in torch.load(run_dir / "state.pt").items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        outcome = soak(Path(place), options.kills, options.seed)
    print(outcome)
    raise SystemExit(0 if outcome.same_metrics and outcome.same_state else 1)
