"""The tokens that may not come next. The host has the sequence, so this takes no host sync."""

from collections.abc import Iterator

from runner.inference.options import Options
from runner.tokenizers.tokenizer import Tokenizer


def banned_tokens(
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
