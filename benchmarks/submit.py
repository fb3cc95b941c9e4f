"""Submitting a sweep to a private Slurm, against Hydra only composing the same points.

python -m benchmarks.submit [--points 100] [--rounds 3]
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import hydra

from runner.__main__ import main as lockstep

ROOT = Path(__file__).parent.parent
# The jobs are held, so that none of them takes the cores from the measurement.
OVERRIDES = ["+exp=gpt_tp2_pp2", "launcher=slurm", "++launcher.sbatch.hold=true"]


@contextlib.contextmanager
def private_cluster() -> Iterator[None]:
    script = ROOT / "slurm" / "cluster.sh"
    with tempfile.TemporaryDirectory() as home:
        subprocess.run([script, "start", home], check=True, stdout=subprocess.DEVNULL)
        os.environ["SLURM_CONF"] = f"{home}/slurm.conf"
        try:
            yield
        finally:
            subprocess.run([script, "stop", home], check=True)


def submit(points: int) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as said:
        status = lockstep(["-m", *OVERRIDES, f"seed=range({points})", f"run_dir={folder}"])
    assert status == 0 and said.getvalue().count("job ") == points, said.getvalue()


def compose(points: int) -> None:
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        for seed in range(points):
            hydra.compose("config", [*OVERRIDES, f"seed={seed}"])


def seconds(work: Callable[[int], None], points: int) -> float:
    started = time.perf_counter()
    work(points)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    options, ratios = parser.parse_args(), []
    with private_cluster():
        for _ in range(options.rounds):
            ours, hydras = seconds(submit, options.points), seconds(compose, options.points)
            ratios.append(ours / hydras)
            print(f"submitting {ours:.2f} s, composing {hydras:.2f} s: {ratios[-1]:.2f}×")
    print(f"{options.points} points: {statistics.median(ratios):.2f}× (median)")


if __name__ == "__main__":
    main()
