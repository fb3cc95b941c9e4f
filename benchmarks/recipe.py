"""+exp=shakespeare_fast against +exp=shakespeare_char. Exits 1 if it misses its targets.

python -m benchmarks.recipe tinyshakespeare.txt [--seeds N] [OVERRIDE ...]
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.runs import output_of

SLOW, FAST = "shakespeare_char", "shakespeare_fast"
MOST_LOSS, MOST_TIME = 1.88, 0.25  # nanoGPT's published loss; a share of the slow recipe's time


class Result(NamedTuple):
    loss: float  # over the whole validation split
    tokens: int  # in that split
    seconds: float  # of all training steps, without start-up and validation


def run(recipe: str, *overrides: str) -> Result:
    runner = [sys.executable, "-m", "runner"]
    with tempfile.TemporaryDirectory() as folder:
        run_dir, scores = Path(folder, "run"), Path(folder, "scores.json")
        output_of([*runner, f"+exp={recipe}", f"run_dir={run_dir}", *overrides])
        rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
        seconds = sum(row["perf/step_s"] for row in rows)
        scoring = ["task=eval", "eval.batches=null", f"eval.out={scores}"]
        output_of([*runner, *scoring, f"checkpoint.load={run_dir}"])
        found = json.loads(scores.read_text())
    return Result(found["loss"], found["tokens"], seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--seeds", type=int, default=3, help="of the fast recipe")
    parser.add_argument("overrides", nargs="*", help="for both recipes, such as device=cpu")
    arguments = parser.parse_intermixed_args()
    turns = [(FAST, seed) for seed in range(1, arguments.seeds + 1)]
    turns.insert(1, (SLOW, 1))  # among the others, in case the machine's speed drifts
    results: dict[str, list[Result]] = {SLOW: [], FAST: []}
    for recipe, seed in turns:
        result = run(recipe, f"data.path={arguments.corpus}", f"seed={seed}", *arguments.overrides)
        results[recipe].append(result)
        scored = f"loss {result.loss:.3f} on {result.tokens:,} tokens"
        print(f"{recipe} seed={seed}: {scored}, {result.seconds:.1f} s", flush=True)
    (slow,), fast = results[SLOW], results[FAST]
    shares = [result.seconds / slow.seconds for result in fast]
    print(f"time: {statistics.median(shares):.3f}x ({min(shares):.3f} to {max(shares):.3f})")
    if any(result.tokens != slow.tokens for result in fast):
        sys.exit("the recipes were scored on different tokens")
    if max(result.loss for result in fast) > MOST_LOSS or max(shares) > MOST_TIME:
        sys.exit(f"the targets are a loss of {MOST_LOSS} in {MOST_TIME}x the time, on every seed")


if __name__ == "__main__":
    main()
