"""How full packed samples are, and how the time to pack grows with the number of records.

python -m benchmarks.packing [--records 1e5 1e6]
"""

import argparse
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from runner.config import keys
from runner.config.schema import Config
from runner.data.datasets import SampleCounts, build_datasets
from runner.data.indexed import OFFSET, FileArray, OpenFile, token_type, write_index
from runner.data.preprocessing.corpus import prepare_corpus

SHORTEST, LONGEST, SEQ_LEN, REPEATS = 20, 400, 2048, 5


def write_records(prefix: Path, count: int) -> int:
    """Returns the number of tokens. They are all zero, in a sparse file."""
    ends, dtype = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, count), token_type(257)
    ends.cumsum(dtype=OFFSET).tofile(listed := prefix.with_suffix(".ends"))
    write_index(prefix.with_suffix(".idx"), FileArray(OpenFile(listed), OFFSET), dtype)
    prefix.with_suffix(".bin").touch()
    os.truncate(prefix.with_suffix(".bin"), ends.sum() * dtype.itemsize)
    return int(ends.sum())


def measure(count: int, folder: str) -> float:
    """Prints and returns the least time from a prepared corpus to its packed samples."""
    tokens = write_records(prefix := Path(folder, "corpus"), count)
    data = {"path": str(prefix), "cache_dir": folder, "seq_len": SEQ_LEN, "packing": "records"}
    config = keys.replace(Config(), {"data": data | {"split": (0, 1, 0)}})
    corpus, seconds = prepare_corpus(config.data), []
    for _ in range(REPEATS):
        started = time.perf_counter()
        samples = len(build_datasets(config, corpus, SampleCounts(0, 0, 0)).valid)
        seconds.append(time.perf_counter() - started)
    tracemalloc.start()
    build_datasets(config, corpus, SampleCounts(0, 0, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{count:,} records: {min(seconds):.3f} s, peak {peak / 2**20:.0f} MiB, "
        f"{tokens / (samples * SEQ_LEN):.2%} of positions are real tokens"
    )
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=float, nargs=2, default=[1e5, 1e6])
    seconds = []
    for count in (counts := parser.parse_args().records):
        with tempfile.TemporaryDirectory() as folder:
            seconds.append(measure(int(count), folder))
    print(f"{counts[1] / counts[0]:g}× the records take {seconds[1] / seconds[0]:.1f}× as long")


if __name__ == "__main__":
    main()
