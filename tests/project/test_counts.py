"""Small versions of `make bench-counts`."""

import pytest

from benchmarks import counts

SMALL = {
    "model.layers": 8,
    "model.hidden": 256,
    "model.heads": 8,
    "model.kv_heads": 2,
    "model.ffn_hidden": 896,
    "model.vocab_size": 1000,
    "data.seq_len": 512,
}


def test_casts_accumulation_and_fused_kernels():
    per_weight, gigabytes = counts.memory_traffic(SMALL).values()
    assert 8 <= per_weight <= 10  # reading and writing the fp32 gradient alone takes 8
    # The budget of Llama 8B, 160 GB, is 75 passes over the residual stream for each layer.
    stream = 2 * SMALL["data.seq_len"] * SMALL["model.hidden"] * SMALL["model.layers"]
    assert 30 * stream <= gigabytes * 1e9 <= 75 * stream


def test_zero_sends_six_bytes_and_shards_evenly():
    sent, imbalance = counts.zero(SMALL, dp=32).values()
    assert sent == pytest.approx(6 * 31 / 32, rel=0.01) and 1 <= imbalance <= 1.05


def test_fsdp_gathers_in_half_precision():
    regathered, kept = counts.fsdp(SMALL, dp=32).values()
    assert 7 < regathered <= 8 and 0.7 < kept <= 1


def test_a_tensor_parallel_block_is_one_graph():
    assert list(counts.graphs(SMALL | {"model.kv_heads": 8}).values()) == [1]
