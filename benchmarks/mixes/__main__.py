"""Random mixes of features and layouts against one process. Exits 1 if any differs or is refused.

python -m benchmarks.mixes [--count N] [--seed S]

The mixes are those of the seeds S to S + N - 1, so several commands can share a range.
"""

import argparse
import contextlib
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.mixes.drawing import arguments_of, draw_mix
from benchmarks.mixes.features import write_inputs
from runner.launch import local


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="lockstep-mixes-"))
    os.environ |= {"LOCKSTEP_CACHE": str(root / "cache"), "OMP_NUM_THREADS": "1"}
    # All ranks are forked from one process, which imports alongside this one.
    multiprocessing.set_forkserver_preload([*local.PRELOAD, "runner.job.train"])
    multiprocessing.forkserver.ensure_running()
    write_inputs(root / "inputs")
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    failed = [seed for seed in seeds if not holds(seed, root)]
    print(f"{len(seeds) - len(failed)} of {len(seeds)} mixes hold")
    if failed:
        sys.exit(f"The seeds {failed} don't. Their runs and their output are in {root}")
    shutil.rmtree(root)


def holds(seed: int, root: Path) -> bool:
    """Run a mix and print its result, with its commands if it fails."""
    from benchmarks.mixes.checking import run_mix, tolerance_of

    gc.freeze()  # walking PyTorch's objects would slow each command down
    mix, folder = draw_mix(seed), root / str(seed)
    folder.mkdir()
    with output_to(folder / "output.txt"):
        size, where = run_mix(mix, folder, root / "inputs")
    is_close = size <= tolerance_of(mix)
    result = f"{'ok' if is_close else 'FAILED':6} {size:7.1e} of {tolerance_of(mix):.0e}"
    print(f"{seed:4} {result}  {' '.join(mix.features)}{f': {where}' if size else ''}", flush=True)
    if is_close:
        shutil.rmtree(folder)
    else:
        for command in mix.commands(folder / "again", root / "inputs"):
            print(f"       python -m runner {shlex.join(arguments_of(command))}", flush=True)
    return is_close


@contextlib.contextmanager
def output_to(path: Path) -> Iterator[None]:
    """Redirect the file descriptors, which ranks inherit."""
    before = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with path.open("a") as file:
        for stream in before:
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, original in before.items():
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


if __name__ == "__main__":
    main()
