"""The time of `task=status` and `task=report` on long runs and wide sweeps, start-up included."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runner.config import keys
from runner.config.schema import Config
from runner.tracking.run_folder import write_config

SHAPES = ((1, 100), (1, 1_000_000), (100, 10_000))  # points, and steps of each
PHASES = ("data", "forward", "backward", "communication", "clip", "optimizer", "logging", "save")
ROUNDS = 3


def write_sweep(folder: Path, points: int, steps: int) -> None:
    chance = random.Random(0)
    names = ["train/grad_norm", "train/lr", "perf/step_s", "perf/tokens_per_s"]
    names += [f"perf/{phase}_s" for phase in PHASES]
    others = [json.dumps({name: chance.random() for name in names})[1:] for _ in range(997)]
    for point in range(points):
        run_dir = folder / f"point_{point}"
        run_dir.mkdir(parents=True)
        changes = {"optim.lr": 1e-4 * (1 + point // 4), "seed": point % 4, "train.steps": steps}
        write_config(keys.replace(Config(), {"run_dir": str(run_dir), **changes}))
        with (run_dir / "metrics.jsonl").open("w") as file:
            for step in range(1, steps + 1):
                loss = 2 + 4 * step ** (-0.2 - point / 500)
                valid = "" if step % 100 else f'"valid/loss": {loss}, '
                loss += chance.gauss(0, 0.05)
                file.write(f'{{"step": {step}, "train/loss": {loss}, {valid}{others[step % 997]}\n')


def seconds(task: str, folder: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "runner", f"task={task}", f"run_dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {shape: Path(scratch, "x".join(map(str, shape))) for shape in SHAPES}
        times: dict[tuple[tuple[int, int], str], list[float]] = {}
        for shape, folder in folders.items():
            write_sweep(folder, *shape)
        for _ in range(ROUNDS):
            for shape, folder in folders.items():
                for task in ("status", "report"):
                    times.setdefault((shape, task), []).append(seconds(task, folder))
        for shape, folder in folders.items():
            status, report = (statistics.median(times[shape, t]) for t in ("status", "report"))
            size = (folder / "report.html").stat().st_size / 1e6
            print(
                f"{shape[0]:>3} × {shape[1]:>9,} steps: "
                f"status {status:.1f} s, report {report:.1f} s and {size:.2f} MB"
            )


if __name__ == "__main__":
    main()
