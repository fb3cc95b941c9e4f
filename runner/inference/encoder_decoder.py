"""Prompting T5: the encoder reads the prompt, once, and the decoder begins a text of its own."""

from collections.abc import Sequence

import numpy as np

from runner.config.model import ModelConfig
from runner.data.sample import DECODER_START, Sample
from runner.data.span_corruption import sentinels
from runner.inference.steps import PromptFormat, Row, padded
from runner.tokenizers.tokenizer import Tokenizer


class EncoderDecoder(PromptFormat):
    continues_prompt = False

    def __init__(self, model: ModelConfig, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        beyond = range(tokenizer.vocab_size, model.vocabulary)
        numbered = enumerate(sentinels(tokenizer))
        self.added = {token: f"<extra_id_{n}>" for n, token in numbered if token in beyond}

    def with_special_tokens(self, ids: list[int], begin: bool) -> list[int]:
        return [*ids, self.tokenizer.eod]

    def first_tokens(self, prompt: list[int]) -> list[int]:
        return [DECODER_START]

    def row(self, prompt: list[int], row: Row) -> Row:
        return row._replace(source=() if row.start else prompt, source_length=len(prompt))

    def fields(self, rows: Sequence[Row]) -> Sample:
        return {
            "tokens": padded([row.source for row in rows]),
            "attention_mask": padded([[1] * row.source_length for row in rows]).astype(np.bool_),
            "decoder_tokens": padded([row.tokens for row in rows]),
        }
