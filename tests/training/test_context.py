"""Context parallelism against one process."""

import pytest

from tests.support import assert_same_run, train

pytestmark = pytest.mark.slow

RUN = ("train.steps=3", "model.layers=2", "model.init_std=0.2", "model.dropout=0.1")


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (
            "model=llama model.kv_heads=2 model.window=5 model.moe.experts=4 data.isolate_documents=true",
            "parallel.cp=3 train.recompute=selective",
        ),
        ("model=gpt", "parallel.cp=2 parallel.tp=2 parallel.sequence_parallel=true ddp=fsdp"),
    ],
)
def test_a_run_is_that_of_one_process(model, layout, tmp_path):
    expected = train(tmp_path / "one", *RUN, *model.split())
    assert_same_run(train(tmp_path / "split", *RUN, *model.split(), *layout.split()), expected)
