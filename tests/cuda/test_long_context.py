"""Sliding windows and context parallelism on GPUs."""

import pytest
import torch

from tests.cuda.measuring import syncs_of_a_step
from tests.support import assert_same_run, on_ranks, tiny_config, train, windows
from tests.support.runs import GPU_RUN, GPU_TOLERANCE

pytestmark = pytest.mark.gpu


def check_kernels():
    for case in windows.CASES:
        assert windows.largest_error("cuda", torch.bfloat16, *case) < 2**-7, case  # flash
        assert windows.largest_error("cuda", torch.float32, *case) < 1e-5, case


def test_windows_and_split_sequences_give_the_cpus_results(machine, tmp_path):
    machine.call(check_kernels)
    config = tiny_config(*windows.GENERATING, "model.window=5", "device=cuda")
    machine.call(on_ranks, windows.check_generation, config, 1e-3)

    trained = "model=llama", "model.kv_heads=2", "model.window=5", "data.isolate_documents=true"
    run = *GPU_RUN, *trained, "precision=bf16"
    rows = machine.train(tmp_path / "gpu", *run, "parallel.cp=3", "ddp=fsdp")
    assert_same_run(rows, train(tmp_path / "cpu", *run), GPU_TOLERANCE["bf16"])
    if len(machine.gpus) > 1:  # ranks that share a GPU wait for it at every collective
        config = tiny_config(*run, "device=cuda", "parallel.cp=2", "model.attention_dropout=0.1")
        assert [len(syncs) for syncs in machine.call(on_ranks, syncs_of_a_step, config)] == [1, 1]
