"""A run whose sequence length and batch size change gives the CPU's run on GPUs."""

import pytest

from tests.support import assert_same_run, train

pytestmark = pytest.mark.gpu

RUN = (
    *("model=llama", "model.layers=2", "data.isolate_documents=true", "eval.every=2"),
    *("train.steps=null", "train.tokens=640", "data.phases=[{at:0.5,seq_len:32,global_batch:4}]"),
)


def test_phases(machine, tmp_path):
    machine.train(tmp_path / "gpu", *RUN, "parallel.pp=2", "train.stop_at=3")
    assert_same_run(machine.train(tmp_path / "gpu", *RUN), train(tmp_path / "cpu", *RUN))
