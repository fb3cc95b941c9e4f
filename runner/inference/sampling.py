"""From a step's logits to tokens and their log-probabilities, for all rows at once.

On a GPU nothing here waits for it, until one copy brings all results to the host.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from runner.inference.steps import SamplingParams, Score, Step
from runner.kernels.host import to_device

# Sorting a whole vocabulary is slow on a CPU, and the `top_p` nucleus is usually within this many.
LIKELY_NUCLEUS = 512

Method = Callable[[Tensor, Sequence[SamplingParams]], Tensor]


def score_rows(
    step: Step, logits: Tensor, vocab_size: int, *, rollouts: bool = False
) -> list[list[Score]]:
    """For each row, the scores of its known tokens and then of a sampled one.

    `logits` are [read rows, positions, vocabulary], or have only each row's last position. Ids from
    `vocab_size` up only pad the model's vocabulary, and are never sampled or listed.
    For `rollouts`, a sampled token is scored at its temperature, and drawn `in_blocks`.
    """
    rows, width, device = step.rows, logits.size(1), logits.device
    places: list[int] = []  # of each token to score, among all rows' positions
    known: list[int] = []
    draws: dict[int, SamplingParams] = {}  # by their index in `places`
    for index, row in zip(step.shared or range(len(rows)), rows, strict=True):
        if row.known:
            places += range(index * width, index * width + len(row.known))
            known += row.known
        if row.draw is not None:
            draws[len(places)] = row.draw
            places.append(index * width + min(len(row.tokens), width) - 1)
            known.append(0)
    if not places:
        return [[] for _ in rows]
    logits, tokens = _select(logits.flatten(0, 1), places), to_device(known, device)
    if draws:
        candidates = _select(logits, list(draws))[:, :vocab_size]
        drawn = draw_tokens(candidates, list(draws.values()), in_blocks=rollouts)
        tokens[to_device(list(draws), device)] = drawn
    if rollouts:
        temperatures = [draws[i].temperature if i in draws else 0 for i in range(len(places))]
        logits = _tempered(logits, [temperature or 1.0 for temperature in temperatures])
    most = min(max(row.alternatives for row in rows), vocab_size)
    scores = iter(_scores(logits.log_softmax(-1), tokens, most, vocab_size))
    counts = [len(row.known) + (row.draw is not None) for row in rows]
    by_row = [list(itertools.islice(scores, count)) for count in counts]
    if not most:
        return by_row
    return [
        [score._replace(alternatives=score.alternatives[: row.alternatives]) for score in own]
        for row, own in zip(rows, by_row, strict=True)
    ]


def _scores(logprobs: Tensor, tokens: Tensor, alternatives: int, vocab_size: int) -> list[Score]:
    ids = tokens[:, None]
    if alternatives:
        ids = torch.cat([ids, logprobs[:, :vocab_size].topk(alternatives).indices], 1)
    table = torch.stack([ids.double(), logprobs.gather(1, ids).double()], -1).tolist()
    if not alternatives:
        return [Score(int(token), logprob) for [(token, logprob)] in table]
    return [
        Score(int(token), logprob, tuple((int(id_), value) for id_, value in others))
        for (token, logprob), *others in table
    ]


def draw_tokens(
    logits: Tensor, draws: Sequence[SamplingParams], *, in_blocks: bool = False
) -> Tensor:
    """A token for each row of `logits`. It depends on that row and its `draws` entry alone.

    `in_blocks` is faster and has the same distribution, but gives another token for a seed.
    """
    device = logits.device
    if any(draw.penalized for draw in draws):
        rows, ids = _places([draw.penalized for draw in draws], device)
        penalties = _column([draw.repetition_penalty for draw in draws], device)[rows, 0]
        seen = logits[rows, ids]
        lowered = torch.where(seen < 0, seen * penalties, seen / penalties)
        logits = logits.index_put((rows, ids), lowered.to(logits.dtype))
    if any(draw.banned for draw in draws):
        banned = _places([draw.banned for draw in draws], device)
        logits = logits.index_put(banned, logits.new_full((), -torch.inf))
    by_method: dict[Method, list[int]] = {}
    for row, draw in enumerate(draws):
        keeps_all = not (draw.top_k or draw.min_p) and draw.top_p == 1
        sample = _sample_in_blocks if in_blocks and keeps_all else _sample
        by_method.setdefault(sample if draw.temperature else _likeliest, []).append(row)
    if len(by_method) == 1:
        return next(iter(by_method))(logits, draws)
    tokens = logits.new_empty(len(draws), dtype=torch.int64)
    for method, own in by_method.items():
        tokens[to_device(own, device)] = method(_select(logits, own), [draws[row] for row in own])
    return tokens


def _likeliest(logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
    return logits.argmax(1)


def _sample_in_blocks(logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
    """`_sample`'s trick twice: for a block of ids by their total probability, and for an id in it.

    That takes about 2 √vocabulary random numbers for a row, which the host makes for all at once.
    """
    rows, vocab_size = logits.shape
    width = 1 << vocab_size.bit_length() // 2
    probs = _tempered(logits, [draw.temperature for draw in draws]).softmax(1)
    if padding := -vocab_size % width:
        probs = F.pad(probs, (0, padding))
    blocks = probs.view(rows, -1, width)
    noise = _exponential_noise([draw.seed for draw in draws], blocks.size(1) + width)
    for_blocks, for_ids = to_device(noise, logits.device).tensor_split([blocks.size(1)], 1)
    chosen = (blocks.sum(2) / for_blocks).argmax(1)
    within = blocks[torch.arange(rows, device=logits.device), chosen]
    return chosen * width + (within / for_ids).argmax(1)


def _exponential_noise(seeds: list[int], count: int) -> NDArray[np.float32]:
    """[seeds, count] positive numbers, from the first outputs of each seed's SplitMix64."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = np.array(seeds, np.uint64)[:, None] + steps
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    uniform = ((bits >> np.uint64(33)).astype(np.float64) + 0.5) * 2.0**-31
    return (-np.log(uniform)).astype(np.float32)


def _tempered(logits: Tensor, temperatures: list[float]) -> Tensor:
    is_plain = all(temperature == 1 for temperature in temperatures)
    return logits if is_plain else logits / _column(temperatures, logits.device)


def _sample(logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
    """The Gumbel-max trick, with exponential noise.

    Rounding changes its result only in a near-tie, whereas it would move every boundary of a
    cumulative sum.
    """
    device = logits.device
    temperatures = _column([draw.temperature for draw in draws], device)
    probs = ((logits - logits.amax(1, keepdim=True)) / temperatures).softmax(1)
    uniform, generator = torch.empty_like(probs), torch.Generator(device)
    for row, draw in zip(uniform, draws, strict=True):
        row.uniform_(generator=generator.manual_seed(draw.seed))
    ratios = probs / uniform.log_().neg_()
    if any(draw.min_p for draw in draws):
        least = _column([draw.min_p for draw in draws], device) * probs.amax(1, keepdim=True)
        ratios.masked_fill_(probs < least, 0)
    tokens = ratios.argmax(1)
    for count, rows in _rows_by_candidates(probs, draws).items():
        best, ids = _select(probs, rows).topk(count)
        allowed = _allowed(best, [draws[row] for row in rows])
        winners = _select(ratios, rows).gather(1, ids).where(allowed, -1).argmax(1, keepdim=True)
        tokens[to_device(rows, device)] = ids.gather(1, winners)[:, 0]
    return tokens


def _rows_by_candidates(probs: Tensor, draws: Sequence[SamplingParams]) -> dict[int, list[int]]:
    """The rows with `top_k` or `top_p`, by how many of the likeliest ids they have to look at."""
    vocab_size, groups = probs.size(1), dict[int, list[int]]()
    likely = min(LIKELY_NUCLEUS, vocab_size)
    for row, draw in enumerate(draws):
        if draw.top_k:
            groups.setdefault(min(draw.top_k, vocab_size), []).append(row)
        elif draw.top_p < 1:
            is_narrow = probs.is_cpu and probs[row].topk(likely).values.sum() >= draw.top_p
            groups.setdefault(likely if is_narrow else vocab_size, []).append(row)
    return groups


def _allowed(best: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
    """Which of each row's sorted probabilities hold its `top_p`: of the `top_k`, if it has that."""
    top_k = _column([draw.top_k for draw in draws], best.device)
    top_p = _column([draw.top_p for draw in draws], best.device)
    shares = torch.where(top_k > 0, best / best.sum(1, keepdim=True), best)
    last = (shares.cumsum(1) < top_p).sum(1, keepdim=True)  # the one that completes the nucleus
    return (torch.arange(best.size(1), device=best.device) <= last) | (top_p == 1)


def _select(matrix: Tensor, rows: list[int]) -> Tensor:
    is_all = len(rows) == len(matrix) and rows == list(range(len(rows)))
    return matrix if is_all else matrix.index_select(0, to_device(rows, matrix.device))


def _places(ids_by_row: list[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The row and the column of each id, to index logits with."""
    rows = np.repeat(np.arange(len(ids_by_row)), [len(ids) for ids in ids_by_row])
    columns = np.fromiter(itertools.chain(*ids_by_row), np.int64)
    return to_device(rows, device), to_device(columns, device)


def _column(values: list[float], device: torch.device) -> Tensor:
    return to_device(np.array(values, np.float32)[:, None], device)
