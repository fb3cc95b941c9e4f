"""One sequence while it is generated: its prompt, tokens, text and finish reason.

It lives on the host, so deciding what to ban and when to stop takes no host sync. For each
forward pass the engine takes its `next_row`, and gives the result to `advance`.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from runner.inference.codec import Codec, Transcript
from runner.inference.options import Options
from runner.inference.steps import Row, SamplingParams, Score
from runner.tokenizers.tokenizer import Tokenizer

Ending = Literal["stop", "length", "not finite"]
NOT_FINITE = "the model's scores are not finite; try precision=fp32, or an earlier checkpoint"
# A sequence that may grow beyond this many positions reserves them by doubling.
FIRST_RESERVATION = 1024


class Delta(NamedTuple):
    """What a completion has added since it was last read."""

    text: str
    scores: list[Score]
    ending: Ending | None


class Completion:
    """Unless it `streams`, its text may be empty until it ends, which is faster."""

    def __init__(
        self, codec: Codec, prompt: list[int], options: Options, seed: int, *, streams: bool = True
    ) -> None:
        self.codec, self.prompt, self.options, self.seed = codec, prompt, options, seed
        self.prompt_scores: list[Score] = []  # from its second token on, if they were asked for
        self.scores: list[Score] = []  # one for each token generated
        self.ending: Ending | None = None
        self.abandoned = False  # any thread may set this, to free the cache slot
        self._tokens = list(codec.format.first_tokens(prompt))
        self._read = 0  # how many of `_tokens` have been through the model
        self._taken = 0  # how many of `scores` `take` has returned
        self._prefilled = False
        self._distinct = set(self._tokens)
        limit, room = options.max_tokens_after(len(self._tokens)), codec.room_after(prompt)
        self.max_tokens = room if limit is None else min(limit, room)
        self.is_cut_by_context = limit is None or room < limit  # if it ends by its length
        self._final_length = len(self._tokens) + self.max_tokens - 1
        before = prompt if options.continues_prompt and codec.format.continues_prompt else []
        self.transcript = Transcript(codec, before, options.stop, streams=streams)

    @property
    def text(self) -> str:
        return self.transcript.text

    @property
    def over(self) -> bool:
        return self.ending is not None or self.abandoned

    @property
    def is_prefilling(self) -> bool:
        return not self._prefilled and not self.over

    @property
    def history(self) -> Hashable:
        """Equal for completions that can share a prefill.

        One that scores its prompt can't, as the limit on a prefill must bound its logits.
        """
        return self if self.options.score_prompt else (tuple(self.prompt), tuple(self._tokens))

    @property
    def prefill_length(self) -> int:
        return max(len(self.prompt), len(self._tokens))

    @property
    def positions(self) -> int:
        """How many positions of the cache it reserves for now."""
        doubled = max(FIRST_RESERVATION, 1 << (len(self._tokens) - 1).bit_length())
        return max(len(self.prompt), min(doubled, self._final_length))

    def preempt(self) -> None:
        """It has lost its slot, so the next prefill recomputes the keys of all its tokens."""
        self._read, self._prefilled = 0, False

    def ends_at(self, token: int) -> bool:
        return token in self.codec.tokenizer.end_ids or token == self.options.stop_token

    def take(self) -> Delta:
        """What is new since the last call."""
        scores, self._taken = self.scores[self._taken :], len(self.scores)
        return Delta(self.transcript.take(), scores, self.ending)

    def next_row(self, most: int, cached: bool) -> Row:
        """The next prefill chunk of up to `most` tokens, or decode token. Uncached: all tokens."""
        start = self._read if cached else 0
        end = self._read = min(len(self._tokens), start + most) if cached else len(self._tokens)
        scoring = self.options.score_prompt and not self.scores
        row = Row(
            self._tokens[start:end],
            start,
            known=tuple(self._tokens[start + 1 : end + 1]) if scoring else (),
            draw=self._sampling_params() if end == len(self._tokens) and self.max_tokens else None,
            alternatives=self.options.alternatives,
        )
        return self.codec.format.row(self.prompt, row)

    def advance(self, row: Row, scores: list[Score]) -> None:
        """Record the scores and the sampled token that the forward pass over `row` returned."""
        if not all(math.isfinite(score.logprob) for score in scores):
            self._end("not finite")
            return
        self.prompt_scores += scores[: len(row.known)]
        if row.draw is not None:
            self._append(scores[-1])
        elif self._read == len(self._tokens):
            self._end("length")

    def _append(self, score: Score) -> None:
        self.scores.append(score)
        self._tokens.append(score.token)
        self._distinct.add(score.token)
        self._prefilled = True
        if self.ends_at(score.token):
            self._end("stop")
            return
        self.transcript.add(score.token)
        if self.transcript.stopped:
            self._end("stop")
        elif len(self.scores) == self.max_tokens:
            self._end("length")

    def _end(self, ending: Ending) -> None:
        self.transcript.close()
        self.ending = ending

    def _sampling_params(self) -> SamplingParams:
        options, count = self.options, len(self.scores)
        banned = set(_banned_tokens(self._tokens, count, options, self.codec.tokenizer))
        return SamplingParams(
            temperature=0.0 if options.greedy else options.temperature,
            top_k=options.top_k,
            top_p=options.top_p_after(count),
            seed=0 if options.greedy else _hash(self.seed, count),
            banned=tuple(token for token in banned if 0 <= token < self.codec.vocab_size),
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            penalized=() if options.repetition_penalty == 1 else tuple(self._distinct),
        )


def completions(
    codec: Codec, prompts: Iterable[list[int]], options: Options, seed: int
) -> Iterator[Completion]:
    """A completion for each prompt, seeded by `seed`, its tokens and how often it came before.

    So a sample doesn't depend on the prompt's index or batch, and a repeated prompt gets a new one.
    """
    repeats: Counter[int] = Counter()
    for prompt in prompts:
        key = _hash(seed, prompt)
        yield Completion(codec, prompt, options, _hash(key, repeats[key]))
        repeats[key] += 1


def _banned_tokens(
    tokens: list[int], generated: int, options: Options, tokenizer: Tokenizer
) -> Iterator[int]:
    """`tokens` are all that the decoder has read, of which the last `generated` are new."""
    for *start, last in options.banned_sequences:
        if not start or tokens[-len(start) :] == start:
            yield last
    if not generated:
        yield from options.banned_first
    if generated < options.min_tokens or len(tokens) < options.min_length:
        yield from tokenizer.end_ids
        yield from () if options.stop_token is None else (options.stop_token,)
    if size := options.no_repeat_ngram_size:
        start = tokens[len(tokens) - size + 1 :]
        ends = range(size - 1, len(tokens))
        yield from (tokens[end] for end in ends if tokens[end - size + 1 : end] == start)
    if not options.newline_after_colon and tokenizer.token_text(tokens[-1]) == ":":
        yield from tokenizer.encode("\n")[-1:]


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())
