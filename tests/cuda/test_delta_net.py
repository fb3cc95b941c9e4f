"""Qwen3.5's delta net on GPUs, without `flash-linear-attention`."""

import pytest

from tests.cuda.measuring import syncs_of_a_step
from tests.support import assert_same_run, on_ranks, tiny_config, train
from tests.support.runs import GPU_RUN

pytestmark = pytest.mark.gpu

MODEL = "model=qwen3_5", "model.layers=2", "model.delta_net.pattern=DF", "data.seq_len=72"


def test_it_trains_as_on_the_cpu_with_one_host_sync_a_step(machine, tmp_path):
    run = (*GPU_RUN, *MODEL, "data.isolate_documents=true", "train.steps=2")
    assert_same_run(machine.train(tmp_path / "gpu", *run), train(tmp_path / "cpu", *run))
    config = tiny_config(*MODEL, "device=cuda", "precision=bf16", "data.isolate_documents=true")
    assert len(machine.call(on_ranks, syncs_of_a_step, config)[0]) == 1
