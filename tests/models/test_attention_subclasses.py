"""What a user's subclass of attention defines takes effect once, whatever its names are."""

import pytest
import torch
from torch import nn

from runner import api
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from tests.support import tiny_config

pytestmark = pytest.mark.fast


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


class WithOurNames(api.RotaryAttention):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.query_norm, self.key_norm, self.window, self.causal = Doubling(), Doubling(), 2, False

    def prepare(self, query, key, batch):
        return super().prepare(self.query_norm(query), self.key_norm(key), batch)


class OverridingMix(api.RotaryAttention):
    def mix_positions(self, query, key, value, batch):
        return super().mix_positions(4 * query, key, value, batch)


def logits(*keys):
    config = tiny_config("model=llama", "model.layers=1", "model.init_std=0.2", *keys)
    model = get_model(config, Mesh(config.parallel), wrap_with_ddp=False)
    return (
        Pipeline(model).run([api.Batch({"tokens": torch.arange(16)[None]})], Objective()).results[0]
    )


@pytest.mark.parametrize("name", ["WithOurNames", "OverridingMix"])
def test_a_subclass_that_quadruples_the_scores(name):
    expected = logits(f"model.attention_scale={4 / 8**0.5}")
    torch.testing.assert_close(logits(f"model.attention={__name__}:{name}"), expected)
