"""A parameter that only some samples use, under each engine."""

import numpy as np
import pytest
import torch

from runner.assembly import get_model
from runner.models.families.gpt import gpt
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, tiny_config
from tests.support.steps import uneven_samples


class Sometimes(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.sample, self.shift = sample, torch.nn.Parameter(torch.zeros(32))

    def forward(self, x, batch):
        return x + self.shift if self.sample in batch.fields["sample_ids"] else x


def provider(config, mesh):
    layers = {}
    for (name, layer), sample in zip(
        gpt(config, mesh).items(), (None, 0, 5, 11, 99, 6), strict=True
    ):
        layers |= (
            {name: layer} if sample is None else {f"before_{name}": Sometimes(sample), name: layer}
        )
    return layers


def gradients(mesh, config):
    trainer = Trainer(config, get_model(config, mesh, provider))
    mine = {k: np.split(v, mesh.dp.size)[mesh.dp.rank] for k, v in uneven_samples(257).items()}
    for _ in range(2):
        found = trainer.backward(mine)
    return pieces(trainer.model.trainable, lambda shard: shard.grad * found.unscale)


@pytest.mark.parametrize("engine", ["torch", "local", "fsdp"])
def test_gradients_match_one_process(engine):
    layout = ("parallel.dp=2", "parallel.pp=2", "parallel.virtual_stages=2", "ddp.bucket_mib=0.001")
    split = tiny_config("train.micro_batch=1", f"ddp={engine}", *layout)
    expected = assemble(on_ranks(gradients, tiny_config("train.micro_batch=1")))
    assert expected["before_blocks.0.shift"].any() and not expected["before_blocks.3.shift"].any()
    torch.testing.assert_close(assemble(on_ranks(gradients, split)), expected, rtol=1e-4, atol=1e-7)
