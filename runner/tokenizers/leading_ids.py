"""The special tokens that a tokenizer puts before a text."""

from runner.tokenizers.tokenizer import PROBE, Tokenizer


def leading_ids(tokenizer: Tokenizer) -> list[int]:
    """Usually BOS or nothing. A text that is to be continued gets these, and no trailing ones."""
    plain, framed = tokenizer.encode(PROBE), tokenizer.encode(PROBE, special=True)
    starts = range(len(framed) - len(plain) + 1)
    return next(framed[:start] for start in starts if framed[start:][: len(plain)] == plain)
