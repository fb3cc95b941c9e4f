"""Muon and the diagnostics on GPUs."""

import pytest

from tests.cuda.measuring import syncs_of_a_step
from tests.support import assert_same_run, on_ranks, tiny_config, train

pytestmark = pytest.mark.gpu

RUN = "optim.name=muon", "model=llama", "model.layers=2", "train.steps=4", "diagnostics.every=2"


def test_muon_resumes_on_gpus_as_on_the_cpu_and_adds_no_host_sync(machine, tmp_path):
    run = *RUN, "optim.groups=[{match:embedding.*,lr_scale:2}]", "optim.eps=1e-4"
    layout = "parallel.tp=2", "parallel.dp=2"
    machine.train(tmp_path / "gpu", *run, *layout, "train.stop_at=2")
    rows = machine.train(tmp_path / "gpu", *run, "parallel.dp=2", "ddp=fsdp", gpus=1)
    assert_same_run(rows, train(tmp_path / "cpu", *run))
    if len(machine.gpus) >= 4:  # ranks that share a GPU wait for it at every collective
        config = tiny_config(*RUN, *layout, "device=cuda", "precision=bf16")
        for syncs in machine.call(on_ranks, syncs_of_a_step, config):
            assert len(syncs) == 1, syncs
