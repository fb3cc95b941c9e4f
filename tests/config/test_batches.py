"""How a global batch is cut into micro-batches and dealt out."""

import itertools

import pytest

from runner.config.batches import Cut, largest_dp, micro_batch
from runner.config.rules import batch_problems
from tests.support import tiny_config

pytestmark = pytest.mark.fast


def test_shares_are_whole_micro_batches_in_order_and_differ_by_one_at_most():
    for count, dp in itertools.combinations_with_replacement(range(19, 0, -1), 2):
        cut, samples = Cut(3 * count, 3, dp), list(range(3 * count))
        shares = [samples[cut.share(rank)] for rank in range(dp)]
        assert [sample for share in shares for sample in share] == samples
        assert len(shares[0]) == 3 * cut.fullest
        assert [len(shares[0]) - len(share) for share in shares] == [
            3 * cut.is_short(rank) for rank in range(dp)
        ]


@pytest.mark.parametrize(
    ("layout", "size"),
    [
        ("parallel.dp=8", 8),
        ("parallel.dp=48", 4),  # 12 samples at most, where 8 gives 16, and 1 gives 11 in 11 passes
        ("parallel.dp=56", 2),  # 10 samples at most, where 4 gives 12
        ("parallel.dp=63", 2),
        ("parallel.dp=7 train.rampup=[8,8,1000]", 1),
    ],
)
def test_the_default_micro_batch_keeps_the_fullest_share_small(layout, size):
    run = "train.global_batch=512 data.seq_len=1024 train.micro_batch_tokens=8192"
    assert micro_batch(tiny_config(*run.split(), *layout.split())) == size


@pytest.mark.parametrize(
    ("keys", "most"),
    [
        ([], 48),
        (["train.micro_batch=2"], 24),
        (["train.micro_batch=2", "train.rampup=[16,16,100]"], 8),
        (["data.phases=[{at: 0.5, global_batch: 20}]"], 20),
        (["train.exact=true"], 12),
        (["train.exact=true", "data.phases=[{at: 0.5, seq_len: 512}]"], 24),
    ],
)
def test_the_largest_dp(keys, most):
    assert largest_dp(tiny_config("train.global_batch=48", *keys)) == most


@pytest.mark.parametrize(
    ("keys", "fixes"),
    [
        ("parallel.dp=13", "try parallel.dp=12, or train.global_batch=13"),
        ("parallel.dp=5 train.micro_batch=3", "dp=4, or train.micro_batch=2, or train.global_"),
        ("parallel.dp=5 train.rampup=[4,4,100]", "try parallel.dp=4, or a start of 5"),
    ],
)
def test_a_replica_without_a_micro_batch_is_refused(keys, fixes):
    (problem,) = batch_problems(tiny_config(*keys.split()))
    assert "too few" in problem and fixes in problem
