"""`task=prepare` against a bare `tokenizers` batch encode, its memory, and its cost for many files.

python -m benchmarks.prepare speed [--megabytes 15]
python -m benchmarks.prepare memory [--megabytes 50 500]
python -m benchmarks.prepare files [--files 10000 100000]
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import tokenizers

from benchmarks.fresh import in_fresh_process
from runner.config.data import DataConfig
from runner.data.preprocessing.builtin import builtin_documents
from runner.data.preprocessing.corpus import choose_tokenizer, prepare_corpus, prepare_prefix

ROUNDS, BARE_BATCH = 5, 1000


def write_corpus(path: Path, megabytes: float) -> None:
    lines = itertools.cycle(json.dumps({"text": text}) + "\n" for text in builtin_documents())
    with path.open("w") as file:
        size = 0
        while size < megabytes * 1e6:
            size += file.write(next(lines))


def prepare_seconds(path: Path, tokenizer: str) -> float:
    """All that the task does once the tokenizer is loaded: hash, parse, encode, write and check."""
    with tempfile.TemporaryDirectory() as folder:
        data = DataConfig(path=str(path), tokenizer=tokenizer, cache_dir=folder)
        loaded, started = choose_tokenizer(data), time.perf_counter()
        prepare_prefix(data, Path(folder, "corpus"), loaded)
        return time.perf_counter() - started


def bare_seconds(path: Path, tokenizer: str) -> float:
    """The library's fastest call alone, on all cores, with the texts already in memory."""
    definition = choose_tokenizer(DataConfig(tokenizer=tokenizer)).definition
    backend = tokenizers.Tokenizer.from_str(definition)
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    started = time.perf_counter()
    for start in range(0, len(texts), BARE_BATCH):
        backend.encode_batch_fast(texts[start : start + BARE_BATCH], add_special_tokens=False)
    return time.perf_counter() - started


def compare_speed(path: Path, tokenizer: str, megabytes: float) -> None:
    ratios = []
    for _ in range(ROUNDS):
        bare, ours = (
            in_fresh_process(way, path, tokenizer)[0] for way in (bare_seconds, prepare_seconds)
        )
        print(f"bare {megabytes / bare:.2f} MB/s, prepare {megabytes / ours:.2f} MB/s")
        ratios.append(bare / ours)
    print(f"{megabytes:g} MB: prepare runs at {statistics.median(ratios):.2f}× the bare speed")


def cpu_seconds(folder: Path, tokenizer: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        data = DataConfig(path=str(folder), tokenizer=tokenizer, cache_dir=cache)
        loaded, started = choose_tokenizer(data), time.process_time()
        prepare_corpus(data, loaded)
        return time.process_time() - started


def compare_file_counts(counts: list[int], tokenizer: str) -> None:
    seconds = []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                Path(folder, f"{number}.txt").write_text(f"This is small file number {number}.\n")
            seconds.append(in_fresh_process(cpu_seconds, Path(folder), tokenizer)[0])
        print(f"{count:,} files: {seconds[-1]:.2f} s of CPU, {seconds[-1] / seconds[0]:.1f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory", "files"])
    parser.add_argument("--megabytes", type=float, nargs="+")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    if options.measure == "files":
        compare_file_counts(options.files, options.tokenizer)
        return
    for megabytes in options.megabytes or {"speed": [15], "memory": [50, 500]}[options.measure]:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(path := Path(folder, "corpus.jsonl"), megabytes)
            if options.measure == "speed":
                compare_speed(path, options.tokenizer, megabytes)
            else:
                seconds, peak = in_fresh_process(prepare_seconds, path, options.tokenizer)
                print(f"{megabytes:g} MB: peak {peak:.0f} MiB, in {seconds:.1f} s")


if __name__ == "__main__":
    main()
