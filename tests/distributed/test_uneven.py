"""A dp that doesn't divide the number of micro-batches, against one process."""

import pytest

from tests.support import assert_same_run, train
from tests.support.runs import AWKWARD, MOE

WATCHED = "diagnostics.every=1", "train.steps=3", "model.layers=2"


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.dp=3 ddp=torch",
        "parallel.dp=4 ddp=fsdp ddp.shard_size=2",
        "parallel.dp=2 parallel.pp=2 ddp=fsdp ddp.keep_gathered=true",
    ],
)
def test_an_exact_run_in_fp16_has_equal_rows_through_ramp_up_and_phases(layout, tmp_path):
    run = *AWKWARD, *WATCHED, "precision=fp16", "precision.loss_scale.initial=1000"
    run += "train.global_batch=7", "train.rampup=[5,2,5]", "data.phases=[{at:0.6,global_batch:9}]"
    expected = train(tmp_path / "one", *run)
    assert [row["samples"] for row in expected] == [5, 12, 21]
    assert train(tmp_path / "split", *run, *layout.split()) == expected


def test_a_filler_leaves_no_trace_in_the_experts_loads_or_the_routers_bias(tmp_path, monkeypatch):
    run = *MOE, *WATCHED, "model.moe.balance=both", "train.global_batch=10", "train.micro_batch=2"
    expected = train(tmp_path / "one", *run)
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")  # the ranks' collectives must match
    assert_same_run(train(tmp_path / "split", *run, "parallel.dp=4", "parallel.ep=2"), expected)
