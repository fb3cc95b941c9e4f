"""The time and memory that the first batch takes after resuming at sample 10^9.

python -m benchmarks.first_batch [--tokens 1e7 1e10]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.fresh import in_fresh_process
from runner.config import keys
from runner.config.schema import Config
from runner.config.timeline import Progress
from runner.data.indexed import OFFSET, FileArray, OpenFile, token_type, write_index
from runner.data.iterators import DataIterators, Share
from runner.data.preprocessing.corpus import prepare_corpus

CONSUMED, BATCH, DOCUMENT = 10**9, 256, 1000


def write_corpus(prefix: Path, tokens: int) -> None:
    """The tokens are all zero, in a sparse file, so that a large corpus needs little disk."""
    ends, dtype = prefix.with_suffix(".ends"), token_type(257)
    np.arange(DOCUMENT, tokens + 1, DOCUMENT, dtype=OFFSET).tofile(ends)
    write_index(prefix.with_suffix(".idx"), FileArray(OpenFile(ends), OFFSET), dtype)
    prefix.with_suffix(".bin").touch()
    os.truncate(prefix.with_suffix(".bin"), tokens // DOCUMENT * DOCUMENT * dtype.itemsize)


def first_batch_seconds(config: Config) -> float:
    started = time.perf_counter()
    consumed = Progress(step=CONSUMED // BATCH, samples=CONSUMED)
    corpus = prepare_corpus(config.data)
    batch = next(DataIterators(config, corpus, consumed, Share()).train)
    assert batch["sample_ids"][0] == CONSUMED and len(batch["tokens"]) == BATCH
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=float, nargs="+", default=[1e7, 1e10])
    for tokens in map(int, parser.parse_args().tokens):
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(prefix := Path(folder, "corpus"), tokens)
            data = {"path": str(prefix), "cache_dir": folder, "seq_len": 2048}
            train = {"samples": 2 * CONSUMED, "global_batch": BATCH}
            config = keys.replace(Config(), {"data": data, "train": train})
            started = time.perf_counter()
            prepare_corpus(config.data)
            print(f"{tokens:,} tokens, checked once in {time.perf_counter() - started:.1f} s")
            for isolate in (False, True):
                variant = keys.replace(config, {"data.isolate_documents": isolate})
                seconds, peak = in_fresh_process(first_batch_seconds, variant)
                print(f"  isolate_documents={isolate}: {seconds:.3f} s, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main()
