"""Saved state, and something around a step, are each added in one file."""

import pytest
import torch

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.train.loop import Callback, Order, Run, train_loop
from runner.train.objectives.language_modeling import LanguageModeling
from runner.train.state import Stateful
from runner.train.trainer import Trainer
from tests.support import saved_tensors, tiny_config, train
from tests.support.steps import uneven_samples

WEIGHT_SUMS = """
import torch

from runner import api
from runner.checkpoint.tensors import part_of, read
from runner.train.state import Stateful


class WeightSums(api.Callback, Stateful):
    '''Each weight's sum over the steps, sharded like the weight, for averaging them later.'''

    sums, steps = None, 0

    def on_start(self, run):
        self.sums = self.sums or {s: torch.zeros_like(s.value) for s in run.model.shards}

    def on_step(self, run):
        for shard, total in self.sums.items():
            total += shard.value
        self.steps += 1
        run.log("summed", self.steps)

    def save(self, snapshot):
        snapshot.values["summed"] = self.steps
        for shard, total in self.sums.items():
            if shard.counted:
                snapshot.tensors[f"sums/{shard.name}"] = part_of(shard, total)

    def read(self, checkpoint, model):
        self.model, self.sums = model, {s: torch.empty_like(s.value) for s in model.shards}
        for shard, total in self.sums.items():
            if shard.counted:
                read(checkpoint, f"sums/{shard.name}", part_of(shard, total))

    def restore(self, checkpoint):
        self.steps = checkpoint.manifest.state["summed"]
        self.model.broadcast({shard: [total] for shard, total in self.sums.items()})
"""

STOPPING = """
from runner import api


class StopAtValidation(api.Callback):
    def on_step(self, run):
        if "valid/loss" in run.metrics:
            run.log("gap", run.metrics["valid/loss"] - run.metrics["train/loss"])
            run.stop()
"""


def test_sharded_state_survives_a_resume_on_another_layout(tmp_path):
    (tmp_path / "sums.py").write_text(WEIGHT_SUMS)
    keys = f"callbacks={tmp_path}/sums.py:WeightSums", "model.layers=1", "train.steps=4"
    keys += "checkpoint.every=1", "checkpoint.keep=null"
    train(tmp_path / "run", *keys, "parallel.tp=2", "train.stop_at=2")
    rows = train(tmp_path / "run", *keys, "parallel.tp=1", "parallel.dp=2", "ddp=fsdp")
    assert [row["summed"] for row in rows] == [1, 2, 3, 4]

    saved = [saved_tensors(folder) for folder in sorted(tmp_path.glob("run/checkpoints/iter_*"))]
    names = [key.removeprefix("model/") for key in saved[0] if key.startswith("model/")]
    expected = {f"sums/{name}": sum(each[f"model/{name}"] for each in saved) for name in names}
    found = {key: value for key, value in saved[-1].items() if key.startswith("sums/")}
    assert len(saved) == 4 and expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_callback_sees_the_validation_and_comes_before_recording_and_saving(tmp_path):
    (tmp_path / "stop.py").write_text(STOPPING)
    keys = f"callbacks={tmp_path}/stop.py:StopAtValidation", "model.layers=1", "eval.every=2"
    *_, last = train(tmp_path / "run", *keys)
    assert (last["step"], last["gap"]) == (2, last["valid/loss"] - last["train/loss"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/iter_*")] == ["iter_0000002"]


@pytest.mark.fast
def test_callbacks_are_called_in_their_declared_order():
    calls = []

    class Noting(Callback):
        def __init__(self, order):
            self.order = order

        def on_step(self, run):
            calls.append(self.order)

    config = tiny_config("model.layers=1", "train.steps=1", "schedule.warmup_steps=0")
    run = Run(Trainer(config, get_model(config, Mesh(config.parallel))))
    train_loop(run, iter([uneven_samples(257)]), [Noting(order) for order in reversed(Order)])
    assert calls == list(Order)


@pytest.mark.fast
def test_an_objective_with_state_is_among_what_a_trainer_saves():
    class WithState(LanguageModeling, Stateful):
        pass

    config = tiny_config("model.layers=1")
    model = get_model(config, Mesh(config.parallel))
    objective = WithState(config, model.mesh, None)
    assert objective in Trainer(config, model, objective).states
