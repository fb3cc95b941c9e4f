"""Callbacks, multiple choice, float inputs and `api.load` do on GPUs what they do on the CPU."""

import pytest
import torch

from runner import api
from runner.__main__ import main
from tests.support import assert_same_run, metrics, train
from tests.support.corpora import questions, write_records
from tests.support.diffusion import KEYS

pytestmark = pytest.mark.gpu

CALLBACK = """
import torch
from runner import api

class Counter(api.Callback):
    count = None

    def on_step(self, run):
        if self.count is None:
            self.count = torch.zeros((), device=run.model.mesh.device)
        assert self.count.device == run.model.mesh.device
        self.count += 1
        run.log("count", self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
"""


def loaded_outputs(run_dir, device):
    loaded = api.load(run_dir, [f"device={device}", "precision=fp32"])
    logits = loaded.model([[100, 101, 102]])
    assert logits.device.type == device
    return logits.cpu().numpy(), loaded.generate("def", temperature=0, max_tokens=4)


def test_the_python_features(machine, tmp_path):
    (tmp_path / "counter.py").write_text(CALLBACK)
    keys = ("model.layers=2", "train.steps=3", f"callbacks={tmp_path}/counter.py:Counter")
    keys += (f"eval.choices.quiz={write_records(tmp_path / 'quiz.jsonl', questions(9))}",)
    machine.train(tmp_path / "gpu", *keys, "parallel.pp=2", "train.stop_at=2")
    assert_same_run(machine.train(tmp_path / "gpu", *keys), train(tmp_path / "cpu", *keys))

    logits, text = machine.call(loaded_outputs, tmp_path / "cpu", "cuda")
    expected, expected_text = loaded_outputs(tmp_path / "cpu", "cpu")
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert text == expected_text

    command = [*KEYS, "train.steps=2", "eval.batches=1", "precision=fp32"]
    assert main([*command, f"run_dir={tmp_path}/discs_cpu"]) == 0
    layout = ("device=cuda", "parallel.tp=2", "parallel.sequence_parallel=true")
    status, output = machine.run(*command, f"run_dir={tmp_path}/discs_gpu", *layout)
    assert status == 0, output
    assert_same_run(metrics(tmp_path / "discs_gpu"), metrics(tmp_path / "discs_cpu"))
