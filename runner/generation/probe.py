"""Checking that a user's own model gives the same scores with the KV cache as without it."""

from collections.abc import Callable

import torch

from runner.generation.codec import Codec
from runner.generation.steps import Row, Score, Step

PROBE_TOKENS = 6
# The most that rounding moves a log-probability. A false alarm costs only speed.
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1


def kv_cache_is_correct(
    run: Callable[[Step], list[list[Score]]], codec: Codec, dtype: torch.dtype
) -> bool:
    """Whether token-by-token decode gives the same log-probabilities as one prefill.

    It doesn't if a layer ignores `batch.positions`, or mixes positions outside cached attention.
    """
    length = min(PROBE_TOKENS, codec.context)
    tokens = [index * codec.vocab_size // (length + 1) for index in range(length + 1)]

    def logprobs(start: int, end: int) -> list[float]:
        source = tokens[:1] if codec.has_encoder else []
        known = tuple(tokens[start + 1 : end + 1])
        row = Row(tokens[start:end], start, source if start == 0 else [], len(source), known)
        return [score.logprob for score in run(Step([row], 0, [], length))[0]]

    prefilled = logprobs(0, length)
    decoded = [logprobs(start, start + 1)[0] for start in range(length)]
    tolerance = FP32_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE
    return all(abs(a - b) <= tolerance for a, b in zip(prefilled, decoded, strict=True))
