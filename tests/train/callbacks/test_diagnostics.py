"""`diagnostics.every`."""

import math

import pytest
import torch

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.nn.batch import Batch
from runner.train.callbacks.diagnostics import Diagnostics
from runner.train.loop import Callback, Run, train_loop
from runner.train.trainer import Trainer
from tests.support import assert_same_run, tiny_config, train
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import uneven_samples

RUN = "model.layers=2", "train.steps=4", "optim.name=muon", "optim.eps=1e-4", "diagnostics.every=2"


class Rows(Callback, list):
    def on_step(self, run):
        self.append(dict(run.row))


@pytest.mark.fast
def test_the_norms_are_those_of_plain_pytorch():
    settings = "train.steps=1", "train.micro_batch=4", "train.freeze=[blocks.1.*]"
    config = tiny_config(*RUN, *settings, "clip.max_norm=0.01")
    model = get_model(config, Mesh(config.parallel))
    before = {shard.name: shard.value.double() for shard in model.shards}
    samples = {name: torch.tensor(array) for name, array in uneven_samples(257).items()}
    expected, x = {}, samples["tokens"]
    for name, layer in list(model.layers().items())[:-1]:
        x = layer(x, Batch(samples)).detach()
        expected[f"layers/{name}/activation_rms"] = x.double().square().mean().sqrt().item()

    run = Run(Trainer(config, model))
    train_loop(run, iter([uneven_samples(257)]), [Diagnostics(every=1), rows := Rows()])
    after = {shard.name: shard.value.double() for shard in model.shards}
    updates = {name: after[name] - before[name] for name in after}
    _, grads = loss_and_gradients(before, samples["tokens"], samples["labels"], 4)
    for kind, tensors in {"weight": after, "update": updates, "grad": grads}.items():
        for layer in (name for name in model.layers() if name != "blocks.1" or kind == "weight"):
            norms = (t.norm().item() for name, t in tensors.items() if name.startswith(layer))
            expected[f"layers/{layer}/{kind}_norm"] = math.hypot(*norms)
    found = {name: value for name, value in rows[0].items() if name.startswith("layers/")}
    assert found == pytest.approx(expected, rel=1e-5)


def test_they_are_the_same_on_any_layout_and_change_nothing(tmp_path):
    expected = train(tmp_path / "one", *RUN)
    assert ["layers/head/grad_norm" in row for row in expected] == [False, True, False, True]
    without = [{k: v for k, v in row.items() if not k.startswith("layers/")} for row in expected]
    assert without == train(tmp_path / "off", *RUN, "diagnostics.every=null")
    layouts = [
        "parallel.tp=2 parallel.pp=2 parallel.dp=2 train.recompute=true",
        "parallel.tp=2 parallel.sequence_parallel=true parallel.cp=2 ddp=fsdp",
    ]
    for number, layout in enumerate(layouts):
        assert_same_run(train(tmp_path / str(number), *RUN, *layout.split()), expected)


def test_they_have_the_same_bits_on_any_layout_under_train_exact(tmp_path):
    run = *RUN, "train.exact=true", "train.micro_batch=3"
    layout = "parallel.tp=2", "parallel.dp=2", "optim.zero=true"
    assert train(tmp_path / "many", *run, *layout) == train(tmp_path / "one", *run)
