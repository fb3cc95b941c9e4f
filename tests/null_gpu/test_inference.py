"""The choice of attention kernel, and what decoding and scoring ask of the GPU."""

import pytest

pytestmark = pytest.mark.null_gpu

LLAMA = [
    "model=llama",
    "model.layers=2",
    "model.hidden=256",
    "model.kv_heads=2",
    "model.vocab_size=4096",
    "generate.batch_size=32",
]
# By dtype, whether there is a mask, and the dropout rate.
KERNELS = {
    ("bfloat16", False, 0.0): "cudnn",
    ("bfloat16", False, 0.1): "flash",
    ("bfloat16", True, 0.0): "efficient",
    ("bfloat16", True, 0.1): "efficient",
    ("float16", True, 0.0): "efficient",
    ("float32", False, 0.0): "efficient",
    ("float32", True, 0.1): "efficient",
}
SAMPLING = [
    {"temperature": 0},
    {"min_p": 0.1, "repetition_penalty": 1.1, "min_tokens": 4, "no_repeat_ngram_size": 2},
    {"top_k": 40, "alternatives": 5},
    {"top_p": 0.9, "newline_after_colon": False},
]


def test_cudnn_gets_neither_a_mask_nor_dropout(null_gpu):
    assert null_gpu.probe("attention_kernels", *KERNELS) == [{name} for name in KERNELS.values()]


def test_decoding_32_rows_is_flash_attention_with_one_host_sync_a_token(null_gpu):
    equal = [(9, {"top_p": 0.9})] * 32
    mixed = [(1 + row % 20, SAMPLING[row % 4]) for row in range(32)]
    command = [*LLAMA, "model.window=8", "model.window_pattern=SF"]
    for calls in null_gpu.probe("decoding", command, equal, mixed):
        assert len(calls.of("sync")) == 1
        assert calls.attention_kernels == {"flash"} and calls.of("plan") == []


def test_multiple_choice_calls_the_head_once_a_micro_batch(null_gpu):
    lengths = [100] * 9 + [50] * 16  # two micro-batches, each of at most 8 × 128 tokens
    calls = null_gpu.probe("choice_scoring", [*LLAMA, "train.micro_batch=8"], lengths)
    assert sum(call.numbers["m"] == 4096 for call in calls.of("matmul")) == 2
    assert calls.attention_kernels == {"flash"} and calls.of("plan") == []
    assert len(calls.of("sync")) == 1
