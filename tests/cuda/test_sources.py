"""An average, and Megatron-LM's checkpoints, load onto GPUs with the bits that a CPU gets."""

import pytest
import torch

from runner.__main__ import main
from tests.support import saved_tensors

pytestmark = pytest.mark.gpu


def test_megatron_checkpoints_and_their_average(machine, written, tmp_path):
    def exports_alike(name, *source):
        command = ("task=export", "export.format=release", *source)
        cpu, gpu = tmp_path / name / "cpu", tmp_path / name / "gpu"
        assert main([*command, f"export.out={cpu}", "device=cpu"]) == 0
        status, output = machine.run(*command, f"export.out={gpu}", "device=cuda", "parallel.tp=2")
        assert status == 0, output
        found, expected = saved_tensors(gpu / "release"), saved_tensors(cpu / "release")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        return gpu

    source = f"checkpoint.load={written}/layer_norm/torch_dist", "data.tokenizer=byte"
    converted, trained = exports_alike("converted", *source), tmp_path / "trained"
    assert main([*source, f"run_dir={trained}", "train.steps=1", "device=cpu"]) == 0
    exports_alike("average", f"checkpoint.load=[{converted},{trained}]")
