"""`train.exact` on GPUs."""

import pytest

from tests.support.runs import AWKWARD

pytestmark = pytest.mark.gpu


def test_layouts_give_equal_rows_on_gpus(machine, tmp_path):
    run = (*AWKWARD, "model=llama", "precision=bf16", "model.z_loss=1e-3", "train.skip_spikes=6")
    run += ("train.exact_max_tp=2", "train.micro_batch=3", "model.head_size=8", "data.seq_len=14")
    expected = machine.train(tmp_path / "one", *run, gpus=1)
    layout = ("parallel.tp=2", "parallel.dp=2", "optim.zero=true", "train.compile=true")
    layout += ("parallel.sequence_parallel=true",)
    assert machine.train(tmp_path / "four", *run, *layout) == expected
