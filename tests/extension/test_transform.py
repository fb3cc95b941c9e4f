"""A model transform takes one file in `runner/transforms/`."""

import pytest
import torch

from runner import transforms
from tests.support import assemble, on_ranks, tiny_config
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import one_step, uneven_samples

DAMPING = '''"""Halves each residual branch, with a constant that isn't part of the weights."""

from dataclasses import dataclass

from runner.models.describe import ModelTransform, named_modules
from runner.nn.layers import LinearOperator, RowParallelLinear


@dataclass(frozen=True)
class Halving(LinearOperator):
    base: LinearOperator

    def row(self, layer, x):
        return self.base.row(layer, x) / 2


def halve_branches(layers, config):
    for _, module in named_modules(layers):
        if isinstance(module, RowParallelLinear):
            module.operator = Halving(module.operator)


TRANSFORM = ModelTransform(halve_branches)
'''


def step_with_transforms_of(mesh, config, folder):
    transforms.__path__.append(folder)
    transforms.all_transforms.cache_clear()
    return one_step(mesh, config)


@pytest.mark.parametrize("exact", ["false", "true"])
def test_a_transform_converts_the_model_on_any_layout(tmp_path, exact):
    (tmp_path / "damping.py").write_text(DAMPING)
    layout = "parallel.tp=2", "parallel.pp=2", "train.micro_batch=2", f"train.exact={exact}"
    config = tiny_config("model.init_std=0.2", "train.freeze=[head.norm.bias]", *layout)
    stats, weights, gradients, _ = zip(
        *on_ranks(step_with_transforms_of, config, str(tmp_path)), strict=True
    )

    def factor(name):
        return 0.5 if ".out." in name or ".down." in name else 1

    halved = {name: weight * factor(name) for name, weight in assemble(weights).items()}
    samples = {name: torch.from_numpy(array) for name, array in uneven_samples(257).items()}
    loss, expected = loss_and_gradients(halved, samples["tokens"], samples["labels"], heads=4)
    assert stats[0].loss == pytest.approx(loss, rel=1e-6)
    found = assemble(gradients)
    assert found.keys() == expected.keys() - {"head.norm.bias"}
    for name, gradient in found.items():
        torch.testing.assert_close(gradient, (expected[name] * factor(name)).float())
