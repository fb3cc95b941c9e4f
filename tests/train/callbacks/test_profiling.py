import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from runner.train.callbacks.speed import peak_tflops_of
from tests.support import last_checkpoint, saved_tensors, train
from tests.support.plain_gpt import loss_and_gradients


def test_a_profile_names_every_part_of_a_step_and_changes_nothing(tmp_path):
    run = (
        "parallel.tp=2",
        "parallel.pp=2",
        "parallel.sequence_parallel=true",
        "ema.decay=0.9",
        "checkpoint.every=3",
        "train.micro_batch=6",
    )
    options = (
        "enabled=true",
        "ranks=[0,3]",
        "active=1",
        "modules=true",
        "shapes=true",
        "memory=true",
    )
    rows = train(tmp_path / "on", *run, *(f"profile.{option}" for option in options))
    assert rows == train(tmp_path / "off", *run)
    assert not (tmp_path / "off/profile").exists()
    folder = tmp_path / "on/profile"
    assert sorted(path.name for path in folder.glob("*.json")) == [
        "rank_0.trace.json",
        "rank_3.trace.json",
    ]
    events = json.loads((folder / "rank_3.trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} >= {
        *(
            "data",
            "forward/stage_1",
            "backward/stage_1",
            "grad_norm",
            "unscale_and_clip",
            "optimizer",
        ),
        *("all_reduce", "all_gather", "reduce_scatter", "send_recv", "ema", "save"),
        *("module/blocks.3.attention", "[memory]"),
    }
    assert "Input Shapes" in (folder / "rank_0.operators.txt").read_text()


def test_flops_match_a_count_on_plain_pytorch_and_phases_fit_the_step(tmp_path):
    train(tmp_path, "parallel.pp=2", "profile.peak_tflops=0.5")
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    saved = saved_tensors(last_checkpoint(tmp_path))
    weights = {key.removeprefix("model/"): saved[key] for key in saved if key.startswith("model/")}
    tokens = torch.zeros(12, 16, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        loss_and_gradients(weights, tokens, tokens, heads=4)
    flops = row["perf/flops_per_s"] * row["perf/step_s"]
    assert flops == pytest.approx(
        counter.get_total_flops(), rel=0.04
    )  # it counts biases and norms too
    assert row["perf/mfu"] == pytest.approx(row["perf/flops_per_s"] / 1e12)
    phases = [
        row[f"perf/{name}_s"]
        for name in ("data", "forward", "backward", "communication", "clip", "optimizer")
    ]
    assert min(phases) > 0 and sum(phases) <= row["perf/step_s"]


SLOW_MLP = """
import time
from runner import api

class Slow(api.Mlp):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.delay = 0.3 if mesh.rank == config.options["slow_rank"] else 0

    def forward(self, *inputs):
        time.sleep(self.delay)
        return super().forward(*inputs)
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_the_slowest_rank_is_the_one_that_was_slowed(rank, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_MLP)
    slowed = (f"model.mlp={tmp_path}/slow.py:Slow", f"model.options.slow_rank={rank}")
    train(tmp_path / "run", *slowed, "parallel.pp=2", "model.layers=2", "train.steps=2")
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert row["perf/slowest_rank"] == rank


@pytest.mark.fast
def test_gpus_are_told_apart_by_name():
    names = (
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA L40S",
        "NVIDIA RTX A1000",
    )
    assert [peak_tflops_of(name) for name in names] == [989, 756, 312, 362, None]
