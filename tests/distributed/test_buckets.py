"""What a rank holds under each kind of data parallelism."""

import copy
import math

import pytest
import torch
from torch import nn

from runner.api import RMSNorm
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.train.trainer import Trainer
from tests.support import on_ranks, refusal, tiny, tiny_config
from tests.support.steps import uneven_samples


def held_share(config, rank, wanted):
    model = get_model(config, Mesh(config.parallel, rank, "meta"))
    shards = [shard for shard in model.shards if wanted(shard)]
    return sum(s.value.numel() for s in shards) / sum(math.prod(s.placement.shape) for s in shards)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("layout", "dense", "experts"),
    [
        ("parallel.dp=4", 1 / 4, 1 / 4),
        ("parallel.dp=4 parallel.ep=2", 1 / 4, 1 / 4),
        ("parallel.dp=4 ddp.shard_size=2", 1 / 2, 1 / 2),
        ("parallel.dp=4 ddp.shard_size=2 parallel.ep=4", 1 / 2, 1 / 4),
    ],
)
def test_fsdp_shards_dense_weights_and_experts(layout, dense, experts):
    config = tiny_config("ddp=fsdp", "model.moe.experts=4", *layout.split())
    for rank in range(4):
        assert held_share(config, rank, lambda s: len(s.placement.shape) == 3) == experts
        found = held_share(config, rank, lambda s: ".mlp." not in s.name)
        assert found == pytest.approx(dense, rel=0.02)


def test_a_shard_size_must_divide_dp(capfd):
    message = refusal(capfd, *tiny("ddp=fsdp", "parallel.dp=4", "ddp.shard_size=3"))
    assert "ddp.shard_size=3 must divide parallel.dp=4" in message


@pytest.mark.fast
@pytest.mark.parametrize("model", ["model=llama", "model.moe.experts=4"])
def test_inference_holds_matrices_in_half_precision_alone(model):
    config = tiny_config("precision=bf16", model)
    built = get_model(config, Mesh(config.parallel), inference=True)
    buckets = built.data_parallel.buckets
    flat = [t for bucket in buckets for t in vars(bucket).values() if torch.is_tensor(t)]
    held = sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in flat})
    count = sum(shard.value.numel() for shard in built.shards)
    assert 2 * count <= held <= 2.1 * count  # norms, biases and routers stay in fp32


class Borrowing(nn.Module):
    """Uses a later layer's parameter without registering it."""

    def __init__(self, layer, parameter):
        super().__init__()
        self.layer, self.borrowed = layer, [parameter]

    def forward(self, x, batch):
        return self.layer(x, batch) * self.borrowed[0]


def step_with_a_borrowed_parameter(mesh, config):
    def provider(model, mesh):
        layers = dict(model.family.provider(model, mesh))
        layers["embedding"] = Borrowing(layers["embedding"], layers["head"].norm.weight)
        return layers

    trainer = Trainer(config, get_model(config, mesh, provider))
    with pytest.raises(InputError, match="used by a layer before the one that holds it"):
        trainer.backward({name: field[:2] for name, field in uneven_samples(257).items()})
    return True


def test_a_gradient_that_comes_after_its_reduction_is_refused():
    layout = "parallel.dp=2", "ddp=local", "ddp.bucket_mib=0.00001", "train.global_batch=4"
    assert all(on_ranks(step_with_a_borrowed_parameter, tiny_config(*layout)))


def norm_of_a_step(change, *overrides):
    """`change` gets the model's layers before they are allocated."""

    def provider(model, mesh):
        change(layers := dict(model.family.provider(model, mesh)))
        return layers

    config = tiny_config("model.layers=2", *overrides)
    model = get_model(config, Mesh(config.parallel), provider)
    return Trainer(config, model).backward(uneven_samples(257)).norm


@pytest.mark.fast
@pytest.mark.parametrize("recompute", ["false", "selective"])
def test_a_hook_that_zeroes_a_gradient_acts_as_freezing_does(recompute):
    def hook(layers):
        layers["blocks.0"].attention.value.weight.register_hook(torch.zeros_like)

    frozen = norm_of_a_step(id, "train.freeze=[blocks.0.attention.value.weight]")
    assert frozen != pytest.approx(norm_of_a_step(id), rel=1e-3)
    assert norm_of_a_step(hook, f"train.recompute={recompute}") == pytest.approx(frozen, rel=1e-5)


@pytest.mark.fast
def test_a_hook_may_change_a_fused_projection_in_place():
    def hooked(scale):
        def change(layers):
            value = layers["blocks.0"].attention.value
            value.register_forward_hook(lambda module, inputs, y: scale(y, 3))

        return change

    assert norm_of_a_step(hooked(torch.Tensor.mul_)) == norm_of_a_step(hooked(torch.mul))


@pytest.mark.fast
def test_a_weight_that_is_changed_behind_its_half_precision_copy_is_refused():
    def clamp(layers):
        @torch.no_grad()
        def before(module, inputs):
            module.weight.clamp_(-0.01, 0.01)

        layers["blocks.0"].mlp.up.register_forward_pre_hook(before)

    with pytest.raises(InputError, match="changed in place"):
        norm_of_a_step(clamp, "precision=bf16")


def copies_share_the_mesh(mesh, config):
    return copy.deepcopy(RMSNorm(config.model, mesh)).mesh is mesh


def test_a_layer_can_be_copied_on_connected_ranks():
    assert on_ranks(copies_share_the_mesh, tiny_config("parallel.dp=2")) == [True, True]
