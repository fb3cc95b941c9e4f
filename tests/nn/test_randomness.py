"""Counter-based weights and masks must look like real random draws."""

from unittest import mock

import numpy as np
import pytest
import torch

from runner.assembly import get_model
from runner.config.parallel import ParallelConfig
from runner.distributed.initial import Initial, key_of
from runner.distributed.mesh import Mesh
from runner.nn.batch import Batch
from runner.nn.dropout import Dropout
from runner.nn.layers import RowParallelLinear
from tests.support import assemble, on_ranks, pieces, tiny_config


def masks(site, p):
    dropout = Dropout(p, Mesh(ParallelConfig()))
    dropout.key.fill_(key_of(0, site))
    return dropout(torch.ones(64, 128, 128), Batch({"sample_ids": torch.arange(64)}))


@pytest.mark.fast
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_unbiased_and_uncorrelated(p):
    x = masks("a", p)
    five_sigma = 5 / x.numel() ** 0.5
    assert x.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (x == 0).float().mean().item() == pytest.approx(p, abs=five_sigma / 2)
    for other in (masks("b", p), *(x.roll(shift, dim) for dim in range(3) for shift in (1, 2, 16))):
        assert torch.corrcoef(torch.stack([x.flatten(), other.flatten()]))[0, 1].abs() < five_sigma


@pytest.mark.fast
def test_a_box_of_weights_is_a_slice_of_the_whole():
    shape, initial = (3000, 1000), Initial(1.0, 0.5)
    whole, part = torch.empty(shape), torch.empty(1500, 300)
    initial.fill(whole, (range(3000), range(1000)), shape, key=7)
    initial.fill(part, (range(1001, 2501), range(700, 1000)), shape, key=7)
    assert torch.equal(part, whole[1001:2501, 700:])
    assert (whole.mean().item(), whole.std().item()) == pytest.approx((1, 0.5), abs=2e-3)
    assert len(whole.unique(dim=0)) == 3000


def drawn_values(mesh, config):
    """How many blocks this rank draws for a weight that is split by its columns."""
    drawn, default_rng = [], np.random.default_rng

    def counting(seed):
        drawn.append(seed)
        return default_rng(seed)

    layer = RowParallelLinear(2048, 2000, mesh)
    with mock.patch.object(np.random, "default_rng", counting):
        model = get_model(config, mesh, lambda *_: {"first": torch.nn.Identity(), "second": layer})
    return len(drawn), pieces(model.shards)


def test_tensor_parallel_ranks_share_the_drawing_of_a_row_parallel_weight():
    [(blocks, whole)] = on_ranks(drawn_values, tiny_config())
    counts, parts = zip(*on_ranks(drawn_values, tiny_config("parallel.tp=2")), strict=True)
    assert counts == (blocks // 2, blocks // 2)
    torch.testing.assert_close(assemble(parts), assemble([whole]), rtol=0, atol=0)
