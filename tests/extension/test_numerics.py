"""Other numerics take one class: here, gradients that are accumulated in float64."""

import torch

from runner.assembly import get_model
from runner.distributed.numerics import Numerics
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, tiny_config
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import my_samples, uneven_samples


class WideAccumulator:
    dtype = torch.float32

    def __init__(self, total):
        self.total = total

    def split(self, sizes, dim=0):
        return [WideAccumulator(part) for part in self.total.split(sizes, dim)]

    def add_(self, grad):
        self.total.add_(grad)

    def addcmul_(self, grad, scale):
        self.total.add_(grad * scale)

    def index_add_(self, dim, index, rows):
        self.total.index_add_(dim, index, rows.double())


class WideNumerics(Numerics):
    accumulator_dtype = torch.float64

    def accumulator(self, total):
        return WideAccumulator(total)


def gradients_with(mesh, config):
    results = []
    for numerics in (Numerics, WideNumerics):
        model = get_model(config, mesh, numerics=numerics)
        unscale = Trainer(config, model).backward(my_samples(mesh)).unscale
        results.append(pieces(model.trainable, lambda shard: shard.grad * unscale))  # noqa: B023
    assert type(mesh.numerics) is Numerics, "a model must leave the mesh as it was"
    return pieces(model.shards), *results


def test_numerics_can_replace_the_accumulators():
    found = []
    for layout in (["parallel.dp=2", "optim.zero=true"], ["parallel.dp=3", "ddp=fsdp"]):
        config = tiny_config("model.layers=1", "model.init_std=0.2", "train.micro_batch=2", *layout)
        found.append([*map(assemble, zip(*on_ranks(gradients_with, config), strict=True))])
    (weights, standard, wide), (_, other_standard, other_wide) = found
    samples = {name: torch.from_numpy(array) for name, array in uneven_samples(257).items()}
    _, expected = loss_and_gradients(weights, samples["tokens"], samples["labels"], heads=4)
    torch.testing.assert_close(wide, {name: grad.float() for name, grad in expected.items()})
    # The order of so few terms no longer shows in fp32.
    assert all(torch.equal(wide[name], other_wide[name]) for name in wide)
    assert not all(torch.equal(standard[name], other_standard[name]) for name in standard)
