"""Hooks, wrappers, subclasses and callbacks plug in."""

import subprocess
import sys

import pytest
import torch

from runner import api
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.distributed.placement import shard_of
from runner.models.families.llama import llama
from runner.train.loop import Callback, Run, train_loop
from runner.train.trainer import Trainer
from tests.support import ROOT, on_ranks, tiny, tiny_config
from tests.support.observing import some_samples

MODELS = [
    "model=gpt",
    "model=llama model.moe.experts=2",
    "model=llama",
    "model=t5 model.vocab_size=357",
]


def silent_modules(mesh, config):
    """The modules with parameters whose forward hook doesn't fire, and the loss with hooks."""
    trainer = Trainer(config, get_model(config, mesh))
    samples = some_samples(config, 12)
    plain, silent = trainer.backward(samples), set()
    for prefix, layer in trainer.model.layers().items():
        for name, module in layer.named_modules(prefix=prefix):
            if list(module.parameters()):
                silent.add(name)
                module.register_forward_hook(lambda *_, name=name: silent.discard(name))
    return silent if trainer.backward(samples) == plain else "hooks changed the step"


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_every_module_with_parameters_fires_its_hook(model, tp):
    config = tiny_config(*model.split(), "model.layers=1", f"parallel.tp={tp}")
    assert on_ranks(silent_modules, config) == [set()] * tp


class Doubling(api.ColumnParallelLinear):
    def forward(self, x):
        return super().forward(2 * x)


def with_doubled_query(how, config, mesh):
    layers = llama(config, mesh)
    attention = layers["blocks.0"].attention
    if how == "subclass":
        attention.query.__class__ = Doubling
    elif how == "pre-hook":
        attention.query.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    elif how == "hook":
        attention.query.register_forward_hook(lambda _, __, output: 2 * output)
    elif how == "wrapper":
        attention.query.register_forward_hook(lambda _, __, output: 2 * output)
        wrapper = torch.nn.Sequential(attention.query)
        wrapper.weight = attention.query.weight  # which keeps the name, and so the initial values
        attention.query = wrapper
    return layers


def norms(mesh, config):
    found = {}
    for how in ("plain", "subclass", "pre-hook", "hook", "wrapper"):
        model = get_model(config, mesh, lambda *given, how=how: with_doubled_query(how, *given))
        found[how] = Trainer(config, model).backward(some_samples(config, 12)).norm
    return found


@pytest.mark.parametrize("tp", [1, 2])
def test_subclasses_wrappers_and_hooks_take_effect(tp):
    keys = ("model=llama", "model.layers=1", "model.init_std=0.3")
    expected = on_ranks(norms, tiny_config(*keys))[0]["hook"]
    found = on_ranks(norms, tiny_config(*keys, f"parallel.tp={tp}"))[0]
    assert found.pop("plain") != pytest.approx(expected, rel=1e-2)
    assert found == pytest.approx(dict.fromkeys(found, expected), rel=1e-4)


class StopsWhenRank1Says(Callback):
    def __init__(self, rank):
        self.rank, self.rows = rank, []

    def rank_values(self):
        return {"enough": self.rank == 1 and len(self.rows) == 2}

    def on_step(self, run):
        run.log("twice", 2 * run.step)
        self.rows.append(run.row)
        if any(run.stats.by_rank["enough"]):
            run.stop()


def logged_until_stopped(mesh, config):
    callback, run = StopsWhenRank1Says(mesh.rank), Run(Trainer(config, get_model(config, mesh)))
    train_loop(run, iter(lambda: some_samples(config, 6), None), [callback])
    return [row["twice"] for row in callback.rows]


def test_a_callback_logs_and_stops_all_ranks_together():
    config = tiny_config("parallel.dp=2", "model.layers=1")
    assert on_ranks(logged_until_stopped, config) == [[2, 4, 6]] * 2


@pytest.mark.fast
def test_an_optimizer_can_see_each_tensors_name_and_placement():
    config = tiny_config("parallel.tp=2")
    trainer = Trainer(config, get_model(config, Mesh(config.parallel, rank=1)))
    shards = map(shard_of, trainer.optimizer.inner.param_groups[0]["params"])
    boxes = {shard.name: shard.box for shard in shards}
    assert boxes["blocks.0.mlp.up.weight"] == (range(64, 128), range(32))


def test_a_single_local_run_imports_no_sweep_or_submission_code(tmp_path):
    program = (
        "import sys; from runner.__main__ import main; main(sys.argv[1:]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, *tiny(f"run_dir={tmp_path}")]
    modules = set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1].split())
    unwanted = {"runner.cli.sweep", "runner.cli.submit", "runner.launch.slurm.sbatch", "submitit"}
    assert "runner.train.loop" in modules and not modules & {*unwanted, "nltk"}
