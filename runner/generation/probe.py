"""Whether a user's own model may be shown one token at a time."""

from collections.abc import Callable

import torch

from runner.generation.codec import Codec
from runner.generation.steps import Row, Score, Step

PROBE_TOKENS = 6
# The most that rounding moves a log-probability. A false alarm costs only speed.
FULL_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1


def cache_is_faithful(
    run: Callable[[Step], list[list[Score]]], codec: Codec, dtype: torch.dtype
) -> bool:
    """It isn't if a layer counts positions for itself, or mixes them outside cached attention."""
    length = min(PROBE_TOKENS, codec.context)
    tokens = [index * codec.vocab_size // (length + 1) for index in range(length + 1)]

    def logprobs(start: int, end: int) -> list[float]:
        source = tokens[:1] * codec.has_encoder
        known = tuple(tokens[start + 1 : end + 1])
        row = Row(tokens[start:end], start, source * (start == 0), len(source), known)
        return [score.logprob for score in run(Step([row], 0, [], length))[0]]

    at_once = logprobs(0, length)
    in_turn = [logprobs(start, start + 1)[0] for start in range(length)]
    tolerance = FULL_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE
    return all(abs(a - b) <= tolerance for a, b in zip(at_once, in_turn, strict=True))
