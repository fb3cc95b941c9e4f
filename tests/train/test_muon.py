"""Muon, and a user's optimizer that asks for whole matrices."""

import math

import pytest
import torch

from runner.__main__ import main
from runner.assembly import get_model
from runner.distributed import whole_matrices
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.train.muon import orthogonalize
from runner.train.optimizer import Optimizer
from runner.train.trainer import Trainer
from tests.support import (
    ROOT,
    assemble,
    assert_same_run,
    last_checkpoint,
    on_ranks,
    pieces,
    refusal,
    saved_tensors,
    tiny,
    tiny_config,
    train,
)
from tests.support.observing import Sent, estimate_of, observe_step
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import uneven_samples

MUON = "optim.name=muon", "model.layers=2"
AWKWARD = "model.hidden=36", "model.heads=2", "model.ffn_hidden=54"


def by_singular_values(matrix, iterations=5):
    """Newton-Schulz applies a polynomial to each singular value, and keeps the vectors."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm()
    for _ in range(iterations):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vh * 0.2 * math.sqrt(max(matrix.shape))


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.fast
def test_steps_match_the_formula_in_float64():
    plain = "schedule.name=constant", "schedule.warmup_steps=0", "clip.max_norm=null"
    config = tiny_config(*MUON, *plain, "optim.lr=0.01", "optim.eps=0.001", "model.tied=false")
    trainer = Trainer(config, get_model(config, Mesh(config.parallel)))
    weights = {shard.name: shard.value.double() for shard in trainer.model.shards}
    initial = {name: weight.clone() for name, weight in weights.items()}
    momenta = {n: 0 for n, w in weights.items() if n.startswith("blocks") and w.dim() == 2}
    groups = [
        {"params": [w], "weight_decay": 0.1 if w.dim() == 2 else 0}
        for name, w in weights.items()
        if name not in momenta
    ]
    adamw = torch.optim.AdamW(groups, 0.01, (0.9, 0.95), 1e-3)
    samples = {key: torch.tensor(array) for key, array in uneven_samples(257).items()}
    for _ in range(3):
        trainer.update(trainer.backward(uneven_samples(257)))
        copies = {name: weight.clone() for name, weight in weights.items()}
        for name, grad in loss_and_gradients(copies, samples["tokens"], samples["labels"], 4)[
            1
        ].items():
            weights[name].grad = grad
        adamw.step()
        for name in momenta:
            momenta[name] = 0.95 * momenta[name] + weights[name].grad
            update = by_singular_values(weights[name].grad + 0.95 * momenta[name])
            weights[name] = weights[name] * (1 - 0.01 * 0.1) - 0.01 * update
    for shard in trainer.model.shards:
        expected, start = weights[shard.name], initial[shard.name]
        torch.testing.assert_close(shard.value.double(), expected, rtol=1e-4, atol=2e-6)
        if shard.name in momenta:
            assert distance(shard.value - start, expected - start) < 1e-4, shard.name


@pytest.mark.fast
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
def test_each_matrix_of_a_batch_is_orthogonalized_apart(dtype, error):
    for shape in ((24, 56), (56, 24)):
        matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
        matrices *= torch.tensor([1e-4, 30, 0])[:, None, None]
        *found, zero = orthogonalize(matrices.to(dtype, copy=True), 5)
        for result, matrix in zip(found, matrices, strict=False):
            assert result.dtype == dtype and distance(result, by_singular_values(matrix)) < error
        assert not zero.any()


@pytest.mark.fast
def test_hidden_matrices_are_the_weights_of_linear_layers_between_the_first_and_last():
    def hidden(*overrides):
        config = tiny_config("model.layers=1", "model.tied=false", *overrides)
        shards = get_model(config, Mesh(config.parallel, device="meta")).shards
        return {shard.name.split(".")[-2] for shard in shards if shard.placement.hidden}

    usual = {"query", "key", "value", "out", "up", "down"}
    assert hidden() == hidden("model.moe.experts=2") == hidden("model=t5") == usual
    config = tiny_config("model.layers=1", "model.lora.rank=2")
    trained = get_model(config, Mesh(config.parallel, device="meta")).trainable
    assert trained and all(shard.placement.hidden for shard in trained)


def step_on_given_gradients(mesh, config):
    """The weights after two steps with gradients that are the same on every layout."""
    whole_matrices.ROUND_ELEMENTS, usual = 3000, whole_matrices.ROUND_ELEMENTS  # several rounds
    model = get_model(config, mesh)
    optimizer, iterated = Optimizer(model, config.optim), []
    whole_matrices.ROUND_ELEMENTS = usual
    if (matrices := optimizer.matrices) is not None:
        map_ = matrices.map_
        matrices.map_ = lambda f, ts: map_(lambda x: iterated.append(len(x)) or f(x), ts)
    initial = pieces(model.shards)
    for step in range(2):
        for shard in model.trainable:
            shard.grad.copy_(gradient_of(shard.name, shard.placement.shape, step)[index(shard)])
        optimizer.step(0.1)
    model.data_parallel.wait_for_weights()
    return initial, pieces(model.shards), iterated


def gradient_of(name, shape, step):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode()) + step))


def index(shard):
    return tuple(slice(indices.start, indices.stop) for indices in shard.box)


def steps_on(*overrides):
    config = tiny_config(*MUON, *AWKWARD, *overrides)
    initial, final, iterated = zip(*on_ranks(step_on_given_gradients, config), strict=True)
    return assemble(initial), assemble(final), iterated


def test_each_expert_is_orthogonalized_whole_and_once_and_all_ranks_share_the_work():
    layout = "parallel.dp=4 parallel.tp=2 parallel.ep=2 ddp=fsdp ddp.shard_size=2"
    settings = "model.moe.experts=4", "optim.muon.momentum=0", "optim.weight_decay=0"
    initial, final, iterated = steps_on(*layout.split(), *settings)
    for name in ("blocks.0.mlp.up.weight", "blocks.1.mlp.down.weight"):
        grads = [gradient_of(name, initial[name].shape, step) for step in range(2)]
        for expert, change in enumerate(final[name] - initial[name]):
            expected = -0.1 * sum(by_singular_values(grad[expert]) for grad in grads)
            assert distance(change, expected) < 1e-5
    assert [sum(batches) for batches in iterated] == [2 * 2 * (4 + 2 * 4) // 8] * 8


@pytest.mark.parametrize(
    ("trained", "layout"),
    [
        ("optim.name=muon model.kv_heads=1", "parallel.tp=2 parallel.dp=3 optim.zero=true"),
        ("optim.name=muon precision=bf16 model.moe.experts=3", "parallel.dp=2 ddp=fsdp"),
    ],
)
def test_exact_updates_have_the_same_bits_on_any_layout(trained, layout):
    _, expected, _ = steps_on(*trained.split(), "train.exact=true")
    _, found, iterated = steps_on(*trained.split(), *layout.split(), "train.exact=true")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert {size for batches in iterated for size in batches} == {1}


@pytest.mark.parametrize(
    ("model", "gathered"), [("model=llama model.moe.shared_experts=1", False), ("model=gpt", True)]
)
def test_replicas_of_a_shard_may_differ_in_which_other_shards_they_hold(model, gathered):
    """Dense weights are sharded over the cp ranks here, and experts are not."""
    run = *model.split(), "model.moe.experts=4"
    layout = "parallel.dp=2 parallel.ep=2 parallel.cp=2 ddp=fsdp ddp.shard_size=2"
    _, found, _ = steps_on(*run, *layout.split(), f"ddp.keep_gathered={gathered}")
    torch.testing.assert_close(found, steps_on(*run)[1])


@pytest.mark.fast
def test_exact_refuses_an_optimizer_whose_bits_depend_on_the_sharding():
    fused = "optim.name=torch.optim:Adam", "optim.options={fused: true}"
    config = tiny_config(*fused, "train.exact=true")
    with pytest.raises(InputError, match="depend on how a tensor is sharded"):
        Optimizer(get_model(config, Mesh(config.parallel)), config.optim)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (
            "model=llama",
            ["parallel.tp=2 parallel.dp=2 ddp=fsdp", "parallel.pp=2 parallel.dp=2 optim.zero=true"],
        ),
        ("model.moe.experts=4", ["parallel.dp=2 parallel.ep=2"]),
    ],
)
def test_twenty_steps_match_one_process(model, layouts, tmp_path):
    run = *MUON, model, "train.steps=20", "eval.every=10", "optim.lr=3e-3"
    expected = train(tmp_path / "one", *run)
    assert expected[-1]["train/loss"] < 0.9 * expected[0]["train/loss"]
    for number, layout in enumerate(layouts):
        assert_same_run(train(tmp_path / str(number), *run, *layout.split()), expected)


def test_it_resumes_exactly_and_on_another_layout(tmp_path):
    run = *MUON, "train.steps=4", "precision=bf16", "parallel.dp=2"
    train(tmp_path / "whole", *run)
    train(tmp_path / "parts", *run, "train.stop_at=2")
    train(tmp_path / "parts", *run)
    whole, parts = (saved_tensors(last_checkpoint(tmp_path / name)) for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    slots = {key.split("/")[1] for key in whole if key.endswith("/blocks.0.mlp.up.weight")}
    assert slots == {"blocks.0.mlp.up.weight", "momentum_buffer"}

    train(tmp_path / "moved", *MUON, "train.stop_at=3", "parallel.tp=2")
    assert_same_run(train(tmp_path / "moved", *MUON), train(tmp_path / "one", *MUON))


def tied_blocks(config, mesh):

    layers = config.family.provider(config, mesh)
    layers["blocks.1"].mlp.up.weight = layers["blocks.0"].mlp.up.weight
    return layers


def test_a_users_optimizer_sees_whole_matrices_even_if_stages_share_them():
    run = f"optim.name={ROOT}/examples/palm/extras.py:Spectral", "optim.weight_decay=0"
    run += (f"model.provider={__file__}:tied_blocks", "parallel.pp=2", "parallel.tp=2")
    initial, final, _ = steps_on(*run)  # which also checks that the copies are equal
    name = "blocks.0.mlp.up.weight"
    grads = [gradient_of(name, initial[name].shape, step).double() for step in range(2)]
    expected = -0.1 * sum(grad / torch.linalg.svdvals(grad)[0] for grad in grads)
    assert distance(final[name] - initial[name], expected) < 1e-5


def test_a_run_without_a_trainable_hidden_matrix_is_refused(tmp_path, capfd):
    run = tiny(*MUON, f"run_dir={tmp_path}/run", "train.freeze=[blocks.*]")
    assert "none of those is trainable" in refusal(capfd, *run)


def normalized_shards(groups, config):
    """A mistake: it takes each shard for a whole matrix."""

    def normalize(optimizer, *_):
        for weight in (w for group in optimizer.param_groups for w in group["params"]):
            weight.grad /= weight.grad.square().mean(-1, keepdim=True).sqrt() + 1

    optimizer = torch.optim.SGD(groups, config.lr)
    optimizer.register_step_pre_hook(normalize)
    return optimizer


def test_verify_compares_the_update(tmp_path, capfd):
    run = *MUON, "task=verify", f"run_dir={tmp_path}/run", "parallel.tp=2", "verify.steps=1"
    assert main(tiny(*run, "parallel.dp=2", "ddp=fsdp", "model.moe.experts=2")) == 0
    assert "  update  " in capfd.readouterr().out
    assert main(tiny(*run, f"optim.name={__file__}:normalized_shards")) == 1
    assert "must work element by element" in capfd.readouterr().err


def test_a_plan_counts_the_state_and_the_traffic_of_real_ranks():
    layout = "parallel.tp=2", "parallel.dp=2", "optim.zero=true", "train.micro_batch=2"
    plans, sent = [], []
    for name in ("adamw", "muon"):
        config = tiny_config(*MUON, *layout, f"optim.name={name}")
        plan, ranks = estimate_of(config), on_ranks(state_and_traffic, config)
        assert plan.memory.optimizer == ranks[plan.rank][0]
        plans.append(plan)
        sent.append(sum(total for _, total in ranks) / len(ranks))
    adamw, muon = plans
    assert sum(muon.traffic) - sum(adamw.traffic) == pytest.approx(sent[1] - sent[0], rel=0.25)


def state_and_traffic(mesh, config):
    with Sent() as sent:
        state = observe_step(mesh, config)["optimizer"]
    return state, sum(sent.by_group.values())


@pytest.mark.fast
def test_a_plan_counts_the_temporary_memory():
    def peak(*overrides):
        memory = estimate_of(tiny_config(*MUON, "model.hidden=512", *overrides)).memory
        return memory.activations + memory.buffers

    hidden_bytes = 4 * 2 * 12 * 512**2
    assert peak("optim.name=adamw") < 2 * hidden_bytes < peak() <= 4 * hidden_bytes
    assert peak("diagnostics.every=1") > peak() + hidden_bytes
