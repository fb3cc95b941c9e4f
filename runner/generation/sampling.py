"""From logits to tokens and their log-probabilities."""

import torch
from torch import Tensor

from runner.generation.steps import Row, SamplingParams, Score

# Sorting a whole vocabulary is slow, and the `top_p` nucleus is usually within this many.
LIKELY_NUCLEUS = 512


def score_row(row: Row, logits: Tensor, vocab_size: int) -> list[Score]:
    """The scores of the row's known tokens, then of a sampled one. `logits` ends with the row.

    Ids from `vocab_size` up only pad the model's vocabulary, and are never sampled or listed.
    """
    tokens = list(row.known)
    if row.draw is not None:
        tokens.append(draw_token(logits[-1, :vocab_size], row.draw))
    if not tokens:
        return []
    logprobs = logits[: len(tokens)].log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    if not row.alternatives:
        return [Score(*pair) for pair in zip(tokens, own, strict=True)]
    values, ids = logprobs[:, :vocab_size].topk(min(row.alternatives, vocab_size))
    best = (
        tuple(zip(*top, strict=True)) for top in zip(ids.tolist(), values.tolist(), strict=True)
    )
    return [Score(*triple) for triple in zip(tokens, own, best, strict=True)]


def draw_token(logits: Tensor, draw: SamplingParams) -> int:
    if draw.banned is not None:
        logits = logits.clone()
        logits[draw.banned] = -torch.inf
    if draw.temperature == 0:
        return int(logits.argmax())
    probs = ((logits - logits.max()) / draw.temperature).softmax(0)
    # The Gumbel-max trick, with exponential noise. Rounding changes its result only in a near-tie,
    # whereas it would move every boundary of a cumulative sum.
    generator = torch.Generator(logits.device).manual_seed(draw.seed)
    noise = -torch.rand(len(logits), generator=generator, device=logits.device).log()
    ids = _allowed(probs, draw.top_k, draw.top_p)
    if ids is None:
        return int((probs / noise).argmax())
    return int(ids[(probs[ids] / noise[ids]).argmax()])


def _allowed(probs: Tensor, top_k: int, top_p: float) -> Tensor | None:
    """The `top_k` likeliest ids and, of those, the fewest that hold `top_p`. None means all."""
    if top_k:
        best, ids = probs.topk(min(top_k, len(probs)))
        best = best / best.sum()
    elif top_p < 1:
        best, ids = probs.topk(min(LIKELY_NUCLEUS, len(probs)))
        if best.sum() < top_p:
            best, ids = probs.sort(descending=True)
    else:
        return None
    return ids if top_p == 1 else ids[: 1 + int((best.cumsum(0) < top_p).sum())]
