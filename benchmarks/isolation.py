"""A training step on one long sequence, with and without isolating its documents.

python -m benchmarks.isolation [--tokens N] [--document N] [--rounds N]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.fresh import in_fresh_process
from runner.assembly import get_model
from runner.config import keys
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.train.trainer import Trainer

MODEL = {"name": "llama", "layers": 2, "hidden": 128, "heads": 4, "kv_heads": 2, "vocab_size": 512}


def timed_step(tokens: int, document: int, isolate: bool) -> Callable[[], float]:
    """Documents have random lengths, with a mean of `document` tokens."""
    config = keys.replace(
        Config(),
        {
            "device": "cpu",
            "precision.name": "fp32",
            "model": MODEL | {"max_positions": tokens},
            "data": {"seq_len": tokens, "isolate_documents": isolate},
            "train": {"global_batch": 1, "micro_batch": 1, "steps": 100},
        },
    )
    trainer = Trainer(config, get_model(config, Mesh(config.parallel)))
    rng = np.random.default_rng(0)
    text = rng.integers(config.model.vocabulary, size=(1, tokens + 1))
    samples = {"tokens": text[:, :-1], "labels": text[:, 1:], "sample_ids": np.arange(1)}
    if isolate:
        samples["documents"] = (rng.random((1, tokens)) < 1 / document).cumsum(1)

    def step() -> float:
        started = time.perf_counter()
        trainer.update(trainer.backward(samples))
        return time.perf_counter() - started

    return step


def one_step(tokens: int, document: int, isolate: bool) -> float:
    return timed_step(tokens, document, isolate)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--document", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases = [(arguments.tokens, arguments.document, isolate) for isolate in (True, False)]
    steps = [timed_step(*case) for case in cases]
    steps[0]()  # to warm up
    rounds = [[step() for step in steps] for _ in range(arguments.rounds)]
    isolated, plain = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(first / second for first, second in rounds)
    print(f"{arguments.tokens:,} tokens, on {torch.get_num_threads()} threads")
    print(f"step: isolated {isolated:.2f} s, not isolated {plain:.2f} s, ratio {ratio:.2f}")
    isolated, plain = (in_fresh_process(one_step, *case)[1] for case in cases)
    ratio = isolated / plain
    print(f"peak: isolated {isolated:.0f} MiB, not isolated {plain:.0f} MiB, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
