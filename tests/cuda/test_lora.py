"""LoRA on GPUs gives the CPU's run, and finds the same base."""

import pytest

from tests.support import assert_same_run, train

pytestmark = pytest.mark.gpu

RUN = ("model=llama", "model.layers=2", "model.lora.rank=4", "precision=bf16", "train.steps=4")
RUN += ("model.lora.tokens=[32,101,256]", "model.lora.dropout=0.1")


def test_adapters_resume_on_gpus_and_merge_there(machine, tmp_path):
    expected = train(tmp_path / "cpu", *RUN)
    train(tmp_path / "gpu", *RUN, "train.stop_at=1")
    layout = ("parallel.tp=2", "parallel.dp=2", "ddp=fsdp")
    rows = machine.train(tmp_path / "gpu", *RUN, *layout)
    assert_same_run(rows[1:], expected[1:], 2**-6)  # two units in bf16's last place

    export = ("task=export", "export.format=release", f"export.out={tmp_path}/merged")
    status, output = machine.run(*export, f"checkpoint.load={tmp_path}/gpu", "parallel.tp=2")
    assert status == 0, output
