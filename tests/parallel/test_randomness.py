"""Counter-based weights and masks must look like real random draws."""

import pytest
import torch

from runner.config.schema import ParallelConfig
from runner.parallel.batch import Batch
from runner.parallel.dropout import Dropout
from runner.parallel.initial import Initial, key_of
from runner.parallel.mesh import Mesh


def masks(site, p):
    dropout = Dropout(p, Mesh(ParallelConfig()))
    dropout.key.fill_(key_of(0, site))
    return dropout(torch.ones(64, 128, 128), Batch({"sample_ids": torch.arange(64)}))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_unbiased_and_uncorrelated(p):
    x = masks("a", p)
    five_sigma = 5 / x.numel() ** 0.5
    assert x.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (x == 0).float().mean().item() == pytest.approx(p, abs=five_sigma / 2)
    for other in (masks("b", p), *(x.roll(shift, dim) for dim in range(3) for shift in (1, 2, 16))):
        assert torch.corrcoef(torch.stack([x.flatten(), other.flatten()]))[0, 1].abs() < five_sigma


def test_a_box_of_weights_is_a_slice_of_the_whole():
    shape, initial = (3000, 1000), Initial(1.0, 0.5)
    whole, part = torch.empty(shape), torch.empty(1500, 300)
    initial.fill(whole, (range(3000), range(1000)), shape, key=7)
    initial.fill(part, (range(1001, 2501), range(700, 1000)), shape, key=7)
    assert torch.equal(part, whole[1001:2501, 700:])
    assert (whole.mean().item(), whole.std().item()) == pytest.approx((1, 0.5), abs=2e-3)
    assert len(whole.unique(dim=0)) == 3000
