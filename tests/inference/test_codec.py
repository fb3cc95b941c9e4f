import pytest
import tokenizers
from tokenizers import models, processors

from runner.config.model import ModelConfig
from runner.inference.codec import Codec
from runner.tokenizers.tokenizer import Tokenizer, byte_tokenizer

pytestmark = pytest.mark.fast


def test_a_t5_of_bytes_reads_and_writes_its_sentinels():
    codec = Codec.of(ModelConfig(name="t5", vocab_size=384, max_positions=99), byte_tokenizer())
    assert codec.vocab_size == 357
    assert codec.encode("a<extra_id_1>b") == [97, 258, 98, 256]
    assert codec.decode([257, 0xC3, 0xA9, 258]) == "<extra_id_0>é<extra_id_1>"


def test_a_prompt_gets_the_tokenizers_first_token_but_not_its_last():
    backend = tokenizers.Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2}, []))
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    codec = Codec(Tokenizer(backend.to_str(), {"bos_token": "<s>", "eos_token": "</s>"}), 9)
    assert [codec.encode("a"), codec.encode("a", begin=True), codec.encode("")] == [
        [0, 2],
        [0, 2],
        [0],
    ]
