"""The parts of `train.exact`, each against plain arithmetic."""

import math

import pytest
import torch

from runner.assembly import get_model
from runner.config.parallel import ParallelConfig
from runner.distributed.mesh import Mesh
from runner.distributed.norms import reproducible_norms
from runner.exact.checksum import CHECKSUM, Checksum
from runner.exact.fixed_point import FixedPoint, IntegerAccumulator
from runner.kernels.reproducible import padded
from runner.train.ema import Ema
from tests.support import assemble, on_ranks, tiny_config
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import one_step, uneven_samples

pytestmark = pytest.mark.fast

ONE_RANK = Mesh(ParallelConfig())


def test_gradients_are_as_close_to_float64_as_ordinary_ones():
    samples = {name: torch.tensor(array) for name, array in uneven_samples(257).items()}
    errors = {}
    for exact in ("false", "true"):
        config = tiny_config("train.micro_batch=2", "model.init_std=0.2", f"train.exact={exact}")
        ((found, weights, gradients, _),) = on_ranks(one_step, config)
        loss, expected = loss_and_gradients(
            assemble([weights]), samples["tokens"], samples["labels"], config.model.heads
        )
        norm = math.hypot(*(grad.norm() for grad in expected.values()))
        assert (found.loss, found.norm) == pytest.approx((loss, norm), rel=1e-6)
        ours = assemble([gradients])
        errors[exact] = math.hypot(*((ours[k] - expected[k]).norm() for k in expected)) / norm
    assert errors["true"] <= 1.1 * errors["false"] < 2e-6


def test_an_accumulator_gives_the_same_bits_in_any_order():
    generator = torch.Generator().manual_seed(0)
    terms = torch.randn(50, 1000, generator=generator) * torch.logspace(-12, 0, 50)[:, None]
    totals = []
    for order in (torch.arange(50), torch.randperm(50, generator=generator)):
        accumulator = IntegerAccumulator(torch.zeros(1000, dtype=torch.int64), FixedPoint())
        for term in terms[order]:
            accumulator.add_(term)
        accumulator.format.flush()
        totals.append(accumulator.total.double() / accumulator.format.factor)
    assert torch.equal(*totals)
    torch.testing.assert_close(totals[0], terms.double().sum(0), rtol=0, atol=50 * 2**-44)


@pytest.mark.parametrize("p", [1, 1.5, 2, 200, math.inf])
def test_a_norm_ignores_how_the_elements_are_divided(p):
    values = torch.randn(300_001, generator=torch.Generator().manual_seed(0)) * 1e-3
    tensors = {"whole": [values], "pieces": values.flip(0).tensor_split([7, 7, 1000, 70_003])}
    norms = reproducible_norms(tensors, p, ONE_RANK)
    assert norms["whole"] == norms["pieces"]
    expected = torch.linalg.vector_norm(values.double() * 1e3, p).item() / 1e3
    assert norms["whole"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_padded_activation_ignores_the_length(dtype):
    values = torch.randn(4000, generator=torch.Generator().manual_seed(0)).to(dtype)
    results = []
    for size in (4000, 13):
        x = values.clone().requires_grad_()
        y = torch.cat([padded(torch.nn.functional.silu, piece) for piece in x.split(size)])
        results.append(torch.stack([y, *torch.autograd.grad(y, x, values)]))
    assert torch.equal(*results)


@pytest.mark.parametrize("decay", [0.3, 0.999])
def test_the_ema_rounds_alike_in_vector_and_scalar_loops(decay):
    model = get_model(tiny_config("train.exact=true", "model.hidden=4", "model.heads=1"), ONE_RANK)
    ema, generator = Ema(model, decay, warmup=False), torch.Generator().manual_seed(0)
    for average, weight in torch.randn(200, 2, generator=generator).tolist():
        for shard, tensor in ema.tensors.items():  # of 4 to 1,028 elements
            tensor.fill_(average)
            shard.value.fill_(weight)
        ema.update()
        assert len(torch.cat([t.flatten() for t in ema.tensors.values()]).unique()) == 1


def test_the_checksum_depends_on_every_bit_and_on_the_order():
    model = get_model(tiny_config("train.exact=true", "model.layers=1"), ONE_RANK)
    checksum, weights = Checksum(model.shards, model.mesh), dict(model.named_parameters())
    seen = [checksum()[CHECKSUM]]
    for name in ("blocks.0.mlp.up.weight", "head.norm.bias"):
        bits = weights[name].view(torch.int32).view(-1)
        for bit in range(32):
            bits[bit] ^= torch.tensor(1, dtype=torch.int32) << bit
            seen.append(checksum()[CHECKSUM])
    matrix = weights["blocks.0.attention.out.weight"]
    for rearranged in (matrix.flip(0), matrix.flip(1), matrix.T.clone(), -matrix):
        matrix.copy_(rearranged)
        seen.append(checksum()[CHECKSUM])
    assert len(set(seen)) == len(seen)
